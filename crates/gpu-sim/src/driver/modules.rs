//! Modules, their functions, and the limits on a launch.

use std::ops::Range;

use super::{Device, Handle, Shape, Work};
use crate::card::Card;
use crate::decode;
use crate::error::{Error, Result, Status, fault};
use crate::machine::{Census, Kernel};
use crate::ptx::{Module, fatbin};

pub struct Loaded {
    module: Module,
    has_machine_code: bool,
}

pub struct Function {
    module: Handle,
    name: String,
    /// Decoded when first needed.
    kernel: Option<Kernel>,
    /// The dynamic shared memory that it has opted in to.
    shared_allowed: Option<usize>,
}

impl Device {
    /// Loads PTX text or a fat binary.
    pub fn load_module(&mut self, image: &[u8]) -> Result<Handle> {
        let fatbin::Image { ptx, has_machine_code } = fatbin::open(image, self.card.architecture)?;
        let module = Module::scan(ptx)?;
        if module.target > self.card.architecture
            || (module.is_specific && module.target != self.card.architecture)
        {
            return Err(Status::NoBinaryForGpu.into());
        }
        Ok(self.modules.add(Loaded { module, has_machine_code }))
    }

    pub fn has_machine_code(&mut self, module: Handle) -> Result<bool> {
        Ok(self.modules.get(module)?.has_machine_code)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result<()> {
        self.finish_everything()?;
        self.functions.items.retain(|_, function| function.module != module);
        self.modules.remove(module)
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        if !self.modules.get(module)?.module.has_kernel(name) {
            return Err(Status::NotFound.into());
        }
        let known =
            self.functions.items.iter().find(|(_, known)| known.module == module && known.name == name);
        Ok(match known {
            Some((&handle, _)) => handle,
            None => {
                self.functions.add(Function { module, name: name.into(), kernel: None, shared_allowed: None })
            }
        })
    }

    pub fn name_of(&mut self, function: Handle) -> Result<&str> {
        Ok(&self.functions.get(function)?.name)
    }

    fn kernel(&mut self, function: Handle) -> Result<&mut Kernel> {
        let Function { module, name, kernel, .. } = self.functions.get(function)?;
        Ok(match kernel {
            Some(kernel) => kernel,
            None => {
                kernel.insert(decode::kernel(&self.modules.get(*module)?.module, name).map_err(blame(name))?)
            }
        })
    }

    /// Where each of a function's parameters goes in the bytes that `launch` takes.
    pub fn parameters(&mut self, function: Handle) -> Result<Vec<Range<usize>>> {
        Ok(self.kernel(function)?.parameters.clone())
    }

    pub fn allow_dynamic_shared(&mut self, function: Handle, size: usize) -> Result<()> {
        let (total, limit) =
            (size.saturating_add(static_shared(self.kernel(function)?)), self.card.shared_per_block);
        let Function { name, shared_allowed, .. } = self.functions.get(function)?;
        if total > limit {
            fault!("{name}: {total} bytes of shared memory are over the card's limit of {limit}");
        }
        *shared_allowed = Some(size);
        Ok(())
    }

    pub fn launch(
        &mut self,
        function: Handle,
        shape: Shape,
        parameters: Vec<u8>,
        stream: Handle,
    ) -> Result<()> {
        if shape.overlaps && self.card.architecture < 90 {
            fault!("programmatic dependent launch needs sm_90");
        }
        let shared_allowed = self.functions.get(function)?.shared_allowed;
        check_limits(self.kernel(function)?, shape, shared_allowed)
            .map_err(blame(self.name_of(function)?))?;
        self.enqueue(stream, Work::Launch { function, shape, parameters })
    }

    pub(super) fn run_kernel(
        &mut self,
        function: Handle,
        shape: Shape,
        parameters: &[u8],
        stream: Handle,
    ) -> Result<()> {
        let Function { module, name, kernel, .. } = self.functions.get(function)?;
        let (module, kernel) =
            (&self.modules.get(*module)?.module, kernel.as_mut().expect("its launch decoded it"));
        let mut census = self.census.as_ref().map(|_| Census::default());
        // A broken kernel leaves out its first block.
        let blocks = (shape, self.card.is_broken(name).into());
        let recent_writes =
            Some(&mut self.streams.get(stream)?.recent_writes).filter(|_| self.card.architecture >= 90);
        kernel
            .run(
                module,
                blocks,
                parameters,
                (&mut self.memory, recent_writes),
                &mut self.shared,
                census.as_mut(),
            )
            .map_err(blame(name))?;
        if let Some(census) = census {
            let [blocks, threads] = [shape.grid, shape.block].map(|extents| extents.iter().product::<u32>());
            let shared = static_shared(kernel) + shape.dynamic_shared;
            let line = format!("{name} blocks={blocks} threads={threads} shared={shared} {census}\n");
            self.write_census(&line)?;
        }
        Ok(())
    }
}

fn blame(kernel: &str) -> impl Fn(String) -> Error {
    move |cause| Error::Fault(format!("{kernel}, {cause}"))
}

fn static_shared(kernel: &Kernel) -> usize {
    kernel.shared.iter().map(|&(_, size)| size).sum()
}

fn check_limits(
    kernel: &Kernel,
    shape: Shape,
    shared_allowed: Option<usize>,
) -> std::result::Result<(), String> {
    let Shape { grid, block, dynamic_shared, .. } = shape;
    for (what, extents, largest) in
        [("grid", grid, Card::LARGEST_GRID), ("block", block, Card::LARGEST_BLOCK)]
    {
        if extents.iter().zip(largest).any(|(extent, largest)| !(1..=largest).contains(extent)) {
            fault!("a {what} of {extents:?} is empty or larger than {largest:?}");
        }
    }
    let threads: u32 = block.iter().product();
    let most = kernel.most_threads.unwrap_or(u32::MAX).min(Card::THREADS_PER_BLOCK);
    if threads > most {
        fault!("a block of {threads} threads is over the limit of {most}");
    }
    if let Some(required) = kernel.required_block.filter(|&required| required != block) {
        fault!("a block of {block:?} is not the required {required:?}");
    }
    let total = static_shared(kernel) + dynamic_shared;
    match shared_allowed {
        None if total > Card::PLAIN_SHARED => {
            fault!("{total} bytes of shared memory need cuFuncSetAttribute")
        }
        Some(allowed) if dynamic_shared > allowed => {
            fault!("{dynamic_shared} bytes of dynamic shared memory are over the {allowed} that were set")
        }
        _ => Ok(()),
    }
}
