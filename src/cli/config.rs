//! `keelet config`, which validates and prints the configuration that the daemon would run on.

use std::io::Write;

use clap::{ArgMatches, Command};
use keelet_config::flags::Flags;
use keelet_config::proxy::ProxySource;
use keelet_config::{API_VERSION, KIND, flags};

use crate::client::credentials::Kubeconfig;
use crate::dynamic_config;

pub fn command() -> Command {
    flags::declare(Command::new("config").about("Check the daemon's flags and files, and print what they add up to"))
}

pub fn run(matches: ArgMatches) -> anyhow::Result<()> {
    let (config, mut warnings) = dynamic_config::preview(&Flags(matches))?;
    if let Some(ProxySource::File { warnings: more, .. }) = config.proxy_source()? {
        warnings.extend(more);
    }
    // A kubeconfig that cannot be opened is skipped: it may not exist yet, or only root may read it.
    let kubeconfigs = [&config.options.kubeconfig, &config.options.bootstrap_kubeconfig];
    for path in kubeconfigs.into_iter().flatten().filter(|path| std::fs::File::open(path).is_ok()) {
        Kubeconfig::read(path)?;
    }
    warnings.iter().for_each(|warning| eprintln!("keelet: warning: {warning}"));
    let mut fields = config.for_display();
    fields["apiVersion"] = API_VERSION.into();
    fields["kind"] = KIND.into();
    Ok(writeln!(std::io::stdout(), "{fields:#}")?)
}
