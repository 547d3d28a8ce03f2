//! LoRA adapters beside a linear weight. A batch's rows may each have another adapter, or none.

use std::sync::{PoisonError, RwLock};

use candle_core::{DType, Result, Tensor, bail};

use crate::{Activation, Backend};

#[derive(Clone, Debug)]
pub struct LoraShape {
    pub inputs: usize,
    /// The outputs of each module that is merged into the weight. Padding may follow them.
    pub parts: Vec<usize>,
    /// How many adapters it holds at once.
    pub slots: usize,
    pub max_rank: usize,
}

impl LoraShape {
    /// The room that a GPU gives each part's rank: whole tiles of its tensor cores.
    pub fn padded_rank(&self) -> usize {
        self.max_rank.next_multiple_of(16)
    }

    /// How many elements all the slots take on a GPU.
    pub fn elements(&self) -> usize {
        let each_rank = self.parts.iter().map(|outputs| self.inputs + outputs).sum::<usize>();
        each_rank.saturating_mul(self.slots).saturating_mul(self.padded_rank())
    }

    /// Each adapted module of a slot, with its first output.
    pub(crate) fn placed<'a>(
        &'a self,
        parts: &'a [Option<LoraPart>],
    ) -> impl Iterator<Item = (usize, &'a LoraPart)> {
        let firsts =
            self.parts.iter().scan(0, |next, outputs| Some(std::mem::replace(next, *next + outputs)));
        firsts.zip(parts).filter_map(|(first, part)| Some((first, part.as_ref()?)))
    }

    /// Kernels do not check an adapter's sizes, so this does.
    pub(crate) fn check(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()> {
        let fits = |(part, &outputs): (&Option<LoraPart>, _)| {
            part.as_ref().is_none_or(|LoraPart { a, b }| {
                let &[rank, inputs] = a.dims() else { return false };
                (1..=self.max_rank).contains(&rank) && inputs == self.inputs && b.dims() == [rank, outputs]
            })
        };
        if slot >= self.slots || parts.len() != self.parts.len() || !parts.iter().zip(&self.parts).all(fits) {
            bail!("an adapter does not fit slot {slot} of {self:?}");
        }
        Ok(())
    }
}

/// One adapter's matrices for one module, on the host. It adds `x · aᵀ · b`.
#[derive(Clone)]
pub struct LoraPart {
    /// `[rank, inputs]`.
    pub a: Tensor,
    /// `[rank, outputs]`, with the adapter's scale in it.
    pub b: Tensor,
}

pub trait Lora: Send + Sync {
    /// Fills a slot. Steps that have been started still get what it had before. Matrices in the activations' type load
    /// fastest.
    fn load(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()>;

    /// Adds to `y` what each row's adapter makes of `x`. `adapters` has each row's slot plus 1, or 0 for none.
    fn add(
        &self,
        backend: &dyn Backend,
        x: &Activation,
        y: Activation,
        adapters: &Tensor,
    ) -> Result<Activation>;
}

/// The reference: adapters in F32 on the host.
pub(crate) struct HostLora {
    shape: LoraShape,
    slots: RwLock<Vec<Vec<Option<LoraPart>>>>,
}

impl HostLora {
    pub fn new(shape: &LoraShape) -> Self {
        Self { shape: shape.clone(), slots: RwLock::new(vec![Vec::new(); shape.slots]) }
    }
}

impl Lora for HostLora {
    fn load(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()> {
        self.shape.check(slot, parts)?;
        let wide = |matrix: &Tensor| matrix.to_dtype(DType::F32)?.contiguous();
        let part = |LoraPart { a, b }: &LoraPart| Ok(LoraPart { a: wide(a)?, b: wide(b)? });
        let parts = parts.iter().map(|given| given.as_ref().map(part).transpose()).collect::<Result<_>>()?;
        self.slots.write().unwrap_or_else(PoisonError::into_inner)[slot] = parts;
        Ok(())
    }

    fn add(
        &self,
        backend: &dyn Backend,
        x: &Activation,
        y: Activation,
        adapters: &Tensor,
    ) -> Result<Activation> {
        let (x, mut sum) =
            (backend.download(x)?.to_dtype(DType::F32)?, backend.download(&y)?.to_dtype(DType::F32)?);
        let adapters = backend.to_host(adapters)?;
        for (number, parts) in (1u32..).zip(self.slots.read().unwrap_or_else(PoisonError::into_inner).iter())
        {
            let own = x.broadcast_mul(&adapters.eq(number)?.to_dtype(DType::F32)?.unsqueeze(1)?)?;
            for (first, LoraPart { a, b }) in self.shape.placed(parts) {
                let change = own.matmul(&a.t()?)?.matmul(b)?;
                sum = (sum + change.pad_with_zeros(1, first, y.width() - first - b.dim(1)?)?)?;
            }
        }
        backend.upload(&sum.to_dtype(backend.precision().dtype())?)
    }
}
