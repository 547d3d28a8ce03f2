//! Graphs, as captured from one stream in relaxed mode.

use super::streams::Work;
use super::{Device, Handle};
use crate::error::{Result, Status, fault};

impl Device {
    pub fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        Ok(self.streams.get(stream)?.capture.is_some())
    }

    pub(crate) fn forbid_in_capture(&mut self, stream: Handle, what: &str) -> Result<()> {
        if self.is_capturing(stream)? { fault!("{what} is illegal during capture") } else { Ok(()) }
    }

    pub fn begin_capture(&mut self, stream: Handle) -> Result<()> {
        if stream == Self::DEFAULT_STREAM {
            fault!("the default stream cannot be captured");
        }
        self.forbid_in_capture(stream, "beginning a capture")?;
        self.streams.get(stream)?.capture = Some(Vec::new());
        Ok(())
    }

    /// Adds an event record node, through which the host and other streams can wait for a part of the graph.
    pub fn record_external(&mut self, event: Handle, stream: Handle) -> Result<()> {
        self.events.get(event)?;
        if !self.is_capturing(stream)? {
            fault!("an external event can only be recorded during capture");
        }
        self.enqueue(stream, Work::Record(event))
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some(graph) = self.streams.get(stream)?.capture.take() else {
            fault!("the stream is not capturing")
        };
        Ok(self.graphs.add(graph))
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result<()> {
        self.graphs.remove(graph)
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let mut nodes = self.graphs.get(graph)?.clone();
        if nodes.len() > self.card.graph_nodes {
            return Err(Status::OutOfMemory.into());
        }
        if self.card.is_broken("cuGraphLaunch") {
            nodes.pop();
        }
        Ok(self.executables.add(nodes))
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Result<()> {
        self.executables.remove(executable)
    }

    pub fn upload_graph(&mut self, executable: Handle, stream: Handle) -> Result<()> {
        self.executables.get(executable)?;
        self.forbid_in_capture(stream, "uploading a graph")
    }

    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result<()> {
        self.forbid_in_capture(stream, "launching a graph")?;
        self.executables.get(executable)?.clone().into_iter().try_for_each(|work| match work {
            Work::Record(event) => self.record(event, stream),
            work => self.enqueue(stream, work),
        })
    }
}
