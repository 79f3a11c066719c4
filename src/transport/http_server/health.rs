//! The text of a `/healthz` that passes, as Kubernetes' components write it.

use axum::extract::RawQuery;
use url::form_urlencoded;

/// Returns `ok`, or with `verbose` in the query a line for each check.
pub fn report(checks: &[&str], RawQuery(query): RawQuery) -> String {
    let parameters = || form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    if parameters().all(|(name, _)| name != "verbose") {
        return "ok".into();
    }
    let line = |check: &&str| match parameters().any(|(name, value)| name == "exclude" && value == *check) {
        true => format!("[+]{check} excluded: ok\n"),
        false => format!("[+]{check} ok\n"),
    };
    checks.iter().map(line).collect::<String>() + "healthz check passed\n"
}
