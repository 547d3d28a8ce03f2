/// Each layer's activations are allocated afresh. The system's allocator hands such sizes back to the kernel at
/// once, and then faults every page in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    sconce_cli::main()
}
