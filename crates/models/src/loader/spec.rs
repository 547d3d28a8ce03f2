//! What a constructor says of the tensors that it wants.

use sconce_ops::{ExpertVectors, LoraShape, Routing};

use super::split::{Part, Split};
use crate::adapters::LoraRoom;
use crate::checkpoint::Arrangement;

/// The prefix of a drafter's modules.
pub const DRAFTER: &str = "mtp.";
/// The LM head's module.
pub const HEAD: &str = "lm_head";

/// Whether a tensor is of a vision tower, or of what joins one to the language model.
pub fn is_of_tower(name: &str) -> bool {
    name.split('.')
        .any(|module| ["visual", "vision_tower", "multi_modal_projector", "embed_vision"].contains(&module))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Projection,
    /// Chooses experts. A small error changes the choice, so `--quantization` leaves it alone.
    Router,
    /// A routed expert, which a step reads only if a token chooses it.
    Expert,
    SharedExpert,
    Head,
    /// A step reads only a few of its rows.
    Embedding,
    /// An embedding that is the head too.
    TiedEmbedding,
    /// A vision tower's weight, which runs in the encoder's workspace.
    Tower,
    /// Takes a tower's rows to the language model's width.
    Merger,
}

impl Role {
    pub fn is_vision(self) -> bool {
        matches!(self, Self::Tower | Self::Merger)
    }

    pub fn is_expert(self) -> bool {
        matches!(self, Self::Expert | Self::SharedExpert)
    }

    pub fn is_head(self) -> bool {
        matches!(self, Self::Head | Self::TiedEmbedding)
    }
}

/// The weights of one or more modules, merged for one GEMM.
#[derive(Clone)]
pub struct LinearSpec {
    /// Each module's name and its number of stored rows.
    pub modules: Vec<(String, usize)>,
    /// How many rows of zeros follow the modules.
    pub padding: usize,
    /// The dimensions that a checkpoint has for the columns.
    pub stored_columns: Vec<usize>,
    /// Applies to each module's weight. One that is rearranged cannot be quantized.
    pub arrangement: Arrangement,
    /// What follows a module's name in that of its weight.
    pub suffix: &'static str,
    pub role: Role,
    /// Set for a routed expert's weight.
    pub stack: Option<Stack>,
    pub split: Split,
}

/// A checkpoint may have the same weight of all of a mixture's experts as one tensor, in place of their modules.
#[derive(Clone)]
pub struct Stack {
    pub name: String,
    pub index: usize,
    pub routing: Routing,
    /// The stack of the experts' other weight.
    pub sibling: String,
    /// Whether the rows of the gate and up projections are interleaved.
    pub is_interleaved: bool,
}

pub struct MoeSpec {
    pub vectors: ExpertVectors,
    pub routing: Routing,
    pub router: LinearSpec,
    /// The gate and up projections, and the down projection. The shared expert is last.
    pub experts: Vec<[LinearSpec; 2]>,
}

impl LinearSpec {
    pub fn new(modules: Vec<(String, usize)>, stored_columns: &[usize], role: Role) -> Self {
        let (stored_columns, arrangement) = (stored_columns.into(), Arrangement::default());
        Self {
            modules,
            padding: 0,
            stored_columns,
            arrangement,
            suffix: ".weight",
            role,
            stack: None,
            split: Split::Whole,
        }
    }

    /// Splits the rows between ranks. `parts` has a list for each module.
    pub fn split_rows(self, parts: Vec<Vec<Part>>) -> Self {
        let is_whole = parts.iter().flatten().all(|part| part.is_whole());
        Self { split: if is_whole { Split::Whole } else { Split::Rows(parts) }, ..self }
    }

    pub fn split_columns(self, part: Part) -> Self {
        Self { split: if part.is_whole() { Split::Whole } else { Split::Columns(part) }, ..self }
    }

    pub fn is_on(&self, rank: usize) -> bool {
        !matches!(self.split, Split::Owned(owner) if owner != rank)
    }

    pub fn is_of_drafter(&self) -> bool {
        self.modules[0].0.starts_with(DRAFTER)
    }

    /// For each module, how many rows a rank has.
    pub fn module_rows(&self) -> impl Iterator<Item = usize> {
        self.modules.iter().enumerate().map(|(index, module)| match &self.split {
            Split::Rows(parts) => parts[index].iter().map(|part| part.each).sum(),
            _ => module.1,
        })
    }

    /// The rows that one rank has, with padding.
    pub fn rows(&self) -> usize {
        self.module_rows().sum::<usize>() + self.padding
    }

    /// The columns that one rank has.
    pub fn columns(&self) -> usize {
        if let Split::Columns(part) = self.split { part.each } else { self.all_columns() }
    }

    pub fn all_columns(&self) -> usize {
        self.stored_columns.iter().product::<usize>() + self.arrangement.zero_columns
    }

    pub fn lora_shape(&self, LoraRoom { slots, max_rank }: LoraRoom) -> LoraShape {
        LoraShape { inputs: self.columns(), parts: self.module_rows().collect(), slots, max_rank }
    }
}

/// All that a constructor has asked for, in its order.
#[derive(Clone, Default)]
pub struct Declared {
    pub linears: Vec<LinearSpec>,
    /// Small tensors, by name and shape. They are kept in F32.
    pub vectors: Vec<(String, Vec<usize>)>,
    /// Tables of I64, by name and length.
    pub tables: Vec<(String, usize)>,
    /// Each scale of an FP8 cache, by the names that it may have.
    pub scales: Vec<Vec<String>>,
    /// Modules that a checkpoint may have, and that change no result.
    pub passed_over: Vec<String>,
    /// Whether the model could draft from a copy of its head.
    pub wants_draft_head: bool,
}
