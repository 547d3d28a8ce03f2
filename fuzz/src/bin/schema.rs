#![no_main]

// With the stack that the server gives to compiling: a pattern's look-aheads nest thousands deep.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(1 << 30);
        thread.spawn_scoped(scope, || sconce_chat::fuzz::schema(bytes)).unwrap();
    })
});
