//! The iptables programs, of the variant that this host uses. All of it blocks.

use std::io;
use std::sync::LazyLock;

use super::ip_family::IpFamily;
use crate::files::read_text;
use crate::netlink::nftables;
use crate::netlink::nftables::Commits;
use crate::process::command::run_blocking;

/// Tells other programs which variant the node uses.
pub const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Iptables {
    pub family: IpFamily,
    /// What follows `iptables` in the programs' names.
    variant: &'static str,
    pub is_nft: bool,
}

impl Iptables {
    /// The variant that alone has the hint, or else the one that `iptables` stands for.
    pub fn of_this_host(family: IpFamily) -> Self {
        static CHOSEN: LazyLock<Iptables> = LazyLock::new(|| {
            let has_hint = |one: &Iptables| one.run(&["-t", "mangle", "-S", HINT_CHAIN]).is_ok();
            match Iptables::in_use(IpFamily::V4).filter(has_hint).collect::<Vec<_>>()[..] {
                [hinted] => hinted,
                _ => Iptables::usual(IpFamily::V4),
            }
        });
        Self { family, ..*CHOSEN }
    }

    pub fn usual(family: IpFamily) -> Self {
        let usual = Self { family, variant: "", is_nft: false };
        Self { is_nft: usual.run(&["--version"]).is_ok_and(|version| version.contains("nf_tables")), ..usual }
    }

    /// The variants that may hold rules. Merely asking the legacy one would load its modules.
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
        self.ask(table, &chains.iter().map(|chain| format!("-S {chain}\n")).collect::<String>())
    }

    pub fn has_rule(self, table: &str, chain: &str, rule: &str) -> bool {
        self.ask(table, &format!("-C {chain} {rule}\n")).is_ok()
    }

    /// `iptables-restore` also takes commands that change nothing, and many in one run.
    fn ask(self, table: &str, commands: &str) -> io::Result<String> {
        run_blocking(&self.program("-restore"), &["-w", "5", "--noflush"], &format!("*{table}\n{commands}COMMIT\n"))
    }

    /// Leaves alone what the script does not name. Each of its tables must have a change.
    pub fn restore(self, script: &str) -> io::Result<()> {
        run_blocking(&self.program("-restore"), &["-w", "5", "--noflush"], script)?;
        if self.is_nft {
            Commits::count_own(script.matches("\nCOMMIT\n").count() as u32);
        }
        Ok(())
    }

    fn program(self, suffix: &str) -> String {
        format!("{}{}{suffix}", self.family.pick("iptables", "ip6tables"), self.variant)
    }
}
