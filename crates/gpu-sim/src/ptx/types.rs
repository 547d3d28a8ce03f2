//! The types that instructions and variables name.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Also untyped bits and predicates.
    Unsigned,
    Signed,
    Float,
    BrainFloat,
}

/// A register holds a value in its low bits. The rest mean nothing, so every reader cuts them off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type {
    pub class: Class,
    /// The bits of one element.
    pub bits: u32,
    /// Whether two elements share the register.
    pub paired: bool,
}

impl Type {
    pub const F32: Self = Self::new(Class::Float, 32);
    pub const F16: Self = Self::new(Class::Float, 16);
    pub const BF16: Self = Self::new(Class::BrainFloat, 16);

    const fn new(class: Class, bits: u32) -> Self {
        Self { class, bits, paired: false }
    }

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::new(Class::Unsigned, 1),
            "bf16" => Self::BF16,
            "bf16x2" => Self { paired: true, ..Self::BF16 },
            "f16x2" => Self { paired: true, ..Self::F16 },
            _ => match name.split_at_checked(1)? {
                ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => {
                    Self::new(Class::Unsigned, bits.parse().ok()?)
                }
                ("s", bits @ ("8" | "16" | "32" | "64")) => Self::new(Class::Signed, bits.parse().ok()?),
                ("f", bits @ ("16" | "32" | "64")) => Self::new(Class::Float, bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub fn is_float(self) -> bool {
        matches!(self.class, Class::Float | Class::BrainFloat)
    }

    pub fn bytes(self) -> usize {
        (self.bits as usize / 8) << u32::from(self.paired)
    }

    #[inline]
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The sign bit of a signed integer, else zero.
    #[inline]
    pub fn sign(self) -> u64 {
        u64::from(self.class == Class::Signed) << (self.bits - 1)
    }

    /// A key that orders integers of this type when it is compared unsigned.
    #[inline]
    pub fn rank(self, register: u64) -> u64 {
        (register & self.mask()) ^ self.sign()
    }

    /// Widens a register's value to 64 bits.
    #[inline]
    pub fn extend(self, register: u64) -> u64 {
        self.rank(register).wrapping_sub(self.sign())
    }

    #[inline]
    pub fn integer(self, register: u64) -> i128 {
        i128::from(self.rank(register)) - i128::from(self.sign())
    }

    /// The integer of this type that is nearest to a value.
    pub fn saturate(self, value: i128) -> u64 {
        value.clamp(self.integer(self.sign()), self.integer(!self.sign())) as u64
    }
}
