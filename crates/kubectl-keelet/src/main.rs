//! The program that kubectl runs for `kubectl keelet`.

fn main() -> std::process::ExitCode {
    kubectl_keelet::main()
}
