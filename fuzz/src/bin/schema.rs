#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sconce_chat::fuzz::schema(bytes));
