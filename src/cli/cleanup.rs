//! `keelet cleanup`, which removes the Service rules of every proxy mode from the machine.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use keelet_config::proxy::ProxyConfig;
use keelet_host::blocking;
use serde_json::Value;

use crate::proxy;

pub fn command() -> Command {
    let config = Arg::new("proxy-config").long("proxy-config").value_name("FILE").value_parser(value_parser!(PathBuf));
    Command::new("cleanup")
        .about("Remove the Service rules of every proxy mode, keelet's or kube-proxy's. Stop the proxier first")
        .arg(config.help("A KubeProxyConfiguration, for its ipvs.excludeCIDRs"))
}

pub fn run(matches: ArgMatches) -> anyhow::Result<()> {
    let config = match matches.get_one::<PathBuf>("proxy-config").filter(|path| path.as_os_str() != "kubeadm") {
        Some(path) => ProxyConfig::from_file(path, &Value::Null)?.0,
        None => ProxyConfig::default(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(blocking(move || proxy::remove_modes(None, &config)))?)
}
