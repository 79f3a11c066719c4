//! Outgoing connections that honour `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` as Go programs do.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::vec::IntoIter;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use keelet_host::network::resolver;
use keelet_host::with_causes;
use tokio::net::TcpStream;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use crate::transport::http_server::{KEEPALIVE_PERIOD, KEEPALIVE_PROBES};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Which proxy to use for which target. The default uses none.
#[derive(Clone, Default)]
pub struct Proxies {
    http: String,
    https: String,
    no_proxy: String,
    /// Loopback is exempt from the environment's proxies, but not from one that was asked for by name.
    also_for_loopback: bool,
}

impl Proxies {
    pub fn from_environment() -> Self {
        let variable = |name: &str| {
            let spellings = [name.to_owned(), name.to_lowercase()];
            spellings
                .iter()
                .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
                .unwrap_or_default()
        };
        Self {
            http: variable("HTTP_PROXY"),
            https: variable("HTTPS_PROXY"),
            no_proxy: variable("NO_PROXY"),
            also_for_loopback: false,
        }
    }

    /// Uses one proxy for every target, as a kubeconfig's `proxy-url` asks.
    pub fn always(proxy: &str) -> Self {
        Self { http: proxy.to_owned(), https: proxy.to_owned(), no_proxy: String::new(), also_for_loopback: true }
    }

    /// The proxy that applies to `target`, if any.
    pub fn for_target(&self, target: &Uri) -> Option<Intercept> {
        if self.http.is_empty() && self.https.is_empty() {
            return None;
        }
        let host = bare_host(target);
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        // Go also takes `*.domain`, and an entry that holds for one port only.
        let own_port = format!(":{}", port(target));
        let entries = self.no_proxy.split(',').map(str::trim).map(|entry| {
            let entry = entry.strip_suffix(&own_port).unwrap_or(entry).trim_matches(['[', ']']);
            entry.strip_prefix("*.").unwrap_or(entry)
        });
        let entries: Vec<&str> = entries.collect();
        if (loopback && !self.also_for_loopback) || entries.contains(&"*") {
            return None;
        }
        Matcher::builder().http(&self.http).https(&self.https).no(entries.join(",")).build().intercept(target)
    }

    /// A connection to `target`, tunnelled if a proxy applies.
    pub async fn dial(&self, target: Uri) -> io::Result<TokioIo<TcpStream>> {
        let Some(proxy) = self.for_target(&target) else { return dial_directly(target).await };
        let failed = |cause: String| io::Error::other(format!("proxy {}: {cause}", proxy.uri()));
        if proxy.uri().scheme_str() != Some("http") {
            return Err(failed("only http:// proxies are supported".into()));
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), connector());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let opened = tokio::time::timeout(CONNECT_TIMEOUT, tunnel.oneshot(target)).await;
        opened.map_err(|_| failed("no answer".into()))?.map_err(|error| failed(with_causes(&error)))
    }
}

pub async fn dial_directly(target: Uri) -> io::Result<TokioIo<TcpStream>> {
    let address = format!("{}:{}", target.host().unwrap_or_default(), port(&target));
    connector()
        .oneshot(target)
        .await
        .map_err(|error| io::Error::other(format!("dial {address}: {}", with_causes(&error))))
}

fn connector() -> HttpConnector<BoxCloneSyncService<Name, IntoIter<SocketAddr>, io::Error>> {
    let resolve = async |name: Name| Ok(resolver::resolve(name.as_str(), 0).await?.into_iter());
    let mut connector = HttpConnector::new_with_resolver(BoxCloneSyncService::new(tower::service_fn(resolve)));
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_keepalive(Some(KEEPALIVE_PERIOD));
    connector.set_keepalive_interval(Some(KEEPALIVE_PERIOD));
    connector.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector
}

/// The host without the brackets of an IPv6 address.
pub fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_follow_go() {
        let proxied = |no_proxy: &str, target: &str| {
            let proxies =
                Proxies { https: "proxy.example:3128".into(), no_proxy: no_proxy.into(), ..Proxies::default() };
            proxies.for_target(&target.parse().unwrap()).is_some()
        };
        let no_proxy = "10.96.0.0/12, fd00::/8,.svc,*.corp.example,api.example:6443,192.0.2.1:6443";
        for direct in ["10.99.0.1:6443", "[fd00::1]", "a.svc", "x.corp.example", "api.example:6443", "192.0.2.1:6443"] {
            assert!(!proxied(no_proxy, &format!("https://{direct}")), "{direct}");
        }
        for far in ["10.0.0.1", "api.example", "192.0.2.1:443", "notsvc"] {
            assert!(proxied(no_proxy, &format!("https://{far}")), "{far}");
        }
        assert!(!proxied("", "https://127.0.0.1:6443") && !proxied("", "https://localhost"));
        assert!(!proxied("*", "https://192.0.2.9") && !proxied("", "http://192.0.2.9"));
    }
}
