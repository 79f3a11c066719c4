fn main() -> std::process::ExitCode {
    keelet::main()
}
