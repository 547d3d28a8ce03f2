//! Makes Rust's structs and C++'s from one declaration.

macro_rules! rust_type {
    ($mutability:ident $pointee:ident) => {
        u64
    };
    ($own:ident) => {
        $own
    };
}

macro_rules! cpp_type {
    (const $pointee:ident) => {
        concat!("const ", stringify!($pointee), "*")
    };
    (mut $pointee:ident) => {
        concat!(stringify!($pointee), "*")
    };
    ($own:ident) => {
        match stringify!($own) {
            "i32" => "int",
            "f32" => "float",
            "U64" => "u64",
            same => same,
        }
    };
}

macro_rules! kernel_abi {
    (
        $($(#[$constant_doc:meta])* const $constant:ident = $value:expr;)*
        ;
        $($(#[$attribute:meta])* struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $(*$mutability:ident)? $type:ident,)*
        })*
    ) => {
        $($(#[$constant_doc])* pub const $constant: usize = $value;)*
        $(
            $(#[$attribute])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $($(#[$doc])* pub $field: rust_type!($($mutability)? $type),)*
            }
        )*

        /// The same in C++, whose compiler checks that it lays each struct out as Rust does.
        pub fn header() -> String {
            let mut lines = vec!["#pragma once\n#include <cstddef>".to_owned()];
            $(lines.push(format!("constexpr int {} = {};", stringify!($constant), $constant));)*
            $(
                let name = stringify!($name);
                let fields = [$(format!("{} {};", cpp_type!($($mutability)? $type), stringify!($field))),*];
                lines.push(format!("struct {name} {{ {} }};", fields.join(" ")));
                lines.push(format!("static_assert(sizeof({name}) == {});", size_of::<$name>()));
                for (field, offset) in [$((stringify!($field), std::mem::offset_of!($name, $field))),*] {
                    lines.push(format!("static_assert(offsetof({name}, {field}) == {offset});"));
                }
            )*
            lines.join("\n") + "\n"
        }
    };
}
