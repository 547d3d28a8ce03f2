//! How a reply carries its numbers: in JSON, or packed.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Default, Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum EncodingFormat {
    #[default]
    Float,
    Base64,
    /// As the body, which the header `metadata` describes.
    Bytes,
    BytesOnly,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EmbedDtype {
    #[default]
    Float32,
    Float16,
    Bfloat16,
    Fp8E4m3,
    Fp8E5m2,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Endianness {
    #[default]
    Native,
    Big,
    Little,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Packing {
    pub embed_dtype: EmbedDtype,
    pub endianness: Endianness,
}

impl Packing {
    pub fn bytes(self, vectors: &[Vec<f32>]) -> Vec<u8> {
        let is_big = self.endianness == Endianness::Big
            || self.endianness == Endianness::Native && cfg!(target_endian = "big");
        let mut bytes = Vec::new();
        for &value in vectors.iter().flatten() {
            let start = bytes.len();
            match self.embed_dtype {
                EmbedDtype::Float32 => bytes.extend(value.to_le_bytes()),
                EmbedDtype::Float16 => bytes.extend(half::f16::from_f32(value).to_le_bytes()),
                EmbedDtype::Bfloat16 => bytes.extend(half::bf16::from_f32(value).to_le_bytes()),
                EmbedDtype::Fp8E4m3 => bytes.push(float8::F8E4M3::from_f32(value).to_bits()),
                EmbedDtype::Fp8E5m2 => bytes.push(float8::F8E5M2::from_f32(value).to_bits()),
            }
            if is_big {
                bytes[start..].reverse();
            }
        }
        bytes
    }

    pub fn base64(self, vectors: &[Vec<f32>]) -> String {
        BASE64_STANDARD.encode(self.bytes(vectors))
    }
}

#[test]
fn each_type_is_packed_in_either_order() {
    use EmbedDtype::*;
    let little: [(_, &[u8]); 5] = [
        (Float32, &[0, 0, 0xc0, 0xbf]),
        (Float16, &[0, 0xbe]),
        (Bfloat16, &[0xc0, 0xbf]),
        (Fp8E4m3, &[0xbc]),
        (Fp8E5m2, &[0xbe]),
    ];
    for (embed_dtype, expected) in little {
        let [little, big] = [Endianness::Little, Endianness::Big]
            .map(|endianness| Packing { embed_dtype, endianness }.bytes(&[vec![-1.5]]));
        assert!(little == expected && big.iter().rev().eq(expected), "{little:x?} for {expected:x?}");
    }
}
