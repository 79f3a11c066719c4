//! Runs the iptables programs, in the variant (legacy or nft) that this host uses. Every call blocks.

use std::io;
use std::sync::LazyLock;

use super::ip_family::IpFamily;
use crate::files::read_text;
use crate::netlink::nftables;
use crate::netlink::nftables::GenerationTracker;
use crate::process::command::run_blocking;

/// An empty chain that tells other programs which variant the node uses.
pub const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

/// The programs of one variant and one IP family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Iptables {
    pub family: IpFamily,
    /// The suffix of `iptables` in the programs' names: `-legacy`, `-nft`, or none for the system's default.
    variant: &'static str,
    pub is_nft: bool,
}

impl Iptables {
    /// Picks the variant that has the hint chain if exactly one does, and otherwise the system's default.
    pub fn detect(family: IpFamily) -> Self {
        static CHOSEN: LazyLock<Iptables> = LazyLock::new(|| {
            let has_hint = |one: &Iptables| one.run(&["-t", "mangle", "-S", HINT_CHAIN]).is_ok();
            match Iptables::in_use(IpFamily::V4).filter(has_hint).collect::<Vec<_>>()[..] {
                [hinted] => hinted,
                _ => Iptables::system_default(IpFamily::V4),
            }
        });
        Self { family, ..*CHOSEN }
    }

    /// The variant that the plain `iptables` command runs.
    pub fn system_default(family: IpFamily) -> Self {
        let system_default = Self { family, variant: "", is_nft: false };
        Self {
            is_nft: system_default.run(&["--version"]).is_ok_and(|version| version.contains("nf_tables")),
            ..system_default
        }
    }

    /// The variants that may hold rules. The legacy one is detected through `/proc`, because running it would load its
    /// modules.
    pub fn in_use(family: IpFamily) -> impl Iterator<Item = Self> {
        let tables = read_text(family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"));
        let legacy = Self { family, variant: "-legacy", is_nft: false };
        let legacy = tables.is_ok_and(|tables| !tables.is_empty()).then_some(legacy);
        legacy.into_iter().chain(nftables::is_available().then_some(Self { family, variant: "-nft", is_nft: true }))
    }

    pub fn run(self, arguments: &[&str]) -> io::Result<String> {
        run_blocking(&self.program(""), &[&["-w", "5"], arguments].concat(), "")
    }

    pub fn save(self) -> io::Result<String> {
        run_blocking(&self.program("-save"), &[], "")
    }

    /// The rules of some chains, as `-S` prints them.
    pub fn list(self, table: &str, chains: &[&str]) -> io::Result<String> {
        self.query(table, &chains.iter().map(|chain| format!("-S {chain}\n")).collect::<String>())
    }

    pub fn has_rule(self, table: &str, chain: &str, rule: &str) -> bool {
        self.query(table, &format!("-C {chain} {rule}\n")).is_ok()
    }

    /// Whether every command of a read-only script succeeds. It takes one process for all of them.
    pub fn succeeds(self, script: &str) -> bool {
        self.run_script(script).is_ok()
    }

    /// Runs read-only commands through `iptables-restore`, which takes many of them in one run.
    fn query(self, table: &str, commands: &str) -> io::Result<String> {
        self.run_script(&format!("*{table}\n{commands}COMMIT\n"))
    }

    /// Applies a script, and leaves alone the chains that it does not name. Each table in the script must have a
    /// change, because each is counted as one nftables commit.
    pub fn restore(self, script: &str) -> io::Result<()> {
        self.run_script(script)?;
        if self.is_nft {
            GenerationTracker::count_own_commits(script.matches("\nCOMMIT\n").count() as u32);
        }
        Ok(())
    }

    fn run_script(self, script: &str) -> io::Result<String> {
        run_blocking(&self.program("-restore"), &["-w", "5", "--noflush"], script)
    }

    fn program(self, suffix: &str) -> String {
        format!("{}{}{suffix}", self.family.pick("iptables", "ip6tables"), self.variant)
    }
}
