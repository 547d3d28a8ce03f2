//! Streams, events and graphs.

use super::Out;
use crate::driver::{Handle, owner_of};
use crate::error::fault;

const NON_BLOCKING: u32 = 1;
const EXTERNAL: u32 = 1;
const RELAXED: i32 = 2;
const AUTO_FREE_ON_LAUNCH: u64 = 1;

export! { driver;
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        if flags != NON_BLOCKING {
            fault!("streams that block on the default stream are not modelled");
        }
        stream.set(driver.context()?.create_stream())
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        driver.context()?.destroy_stream(stream)
    }

    fn cuStreamSynchronize(stream: Handle) {
        driver.traced(format_args!("{stream:#x}")).context()?.synchronize(stream)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        driver.traced(format_args!("{stream:#x} {event:#x}")).context()?.wait_for_event(stream, event)
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        event.set(driver.context()?.create_event())
    }

    fn cuEventDestroy_v2(event: Handle) {
        driver.context()?.destroy_event(event)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        driver.context()?.record(event, stream)
    }

    fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        if flags != EXTERNAL {
            fault!("the flags {flags:#x} are not modelled");
        }
        driver.context()?.record_external(event, stream)
    }

    fn cuEventSynchronize(event: Handle) {
        driver.traced(format_args!("{event:#x}")).context()?.synchronize_event(event)
    }

    fn cuEventQuery(event: Handle) {
        driver.context()?.query_event(event)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        milliseconds.set(driver.context()?.milliseconds_between(start, end)?)
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: i32) {
        if mode != RELAXED {
            fault!("only the relaxed mode of capture is modelled");
        }
        driver.traced(format_args!("{stream:#x}")).context()?.begin_capture(stream)
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        graph.set(driver.traced(format_args!("{stream:#x}")).context()?.end_capture(stream)?)
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<i32>) {
        status.set(driver.context()?.is_capturing(stream)?.into())
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) {
        if flags & !AUTO_FREE_ON_LAUNCH != 0 {
            fault!("the flags {flags:#x} are not modelled");
        }
        executable.set(driver.context()?.instantiate(graph)?)
    }

    fn cuGraphUpload(executable: Handle, stream: Handle) {
        driver.traced(format_args!("{executable:#x}")).context()?.upload_graph(executable, stream)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        driver.traced(format_args!("{executable:#x}")).context()?.launch_graph(executable, stream)
    }

    #[on(owner_of(graph))]
    fn cuGraphDestroy(graph: Handle) {
        driver.device()?.destroy_graph(graph)
    }

    #[on(owner_of(executable))]
    fn cuGraphExecDestroy(executable: Handle) {
        driver.device()?.destroy_executable(executable)
    }
}
