//! The parameters of `/logs/?query=`, which asks for a file or for the logs of services.

use http::StatusCode;
use jiff::Timestamp;
use url::form_urlencoded;

use super::error::HttpError;

const MAX_SERVICES: usize = 4;
const MAX_NAME_BYTES: usize = 256;
const MAX_TAIL_LINES: i64 = 100_000;

#[derive(Debug, PartialEq)]
pub enum LogQuery {
    /// A path in `/var/log`.
    File(String),
    /// `filters` are arguments of journalctl.
    Services { names: Vec<String>, filters: Vec<String> },
}

/// Returns `None` if the request has no `query`.
pub fn parse(raw: &str) -> Result<Option<LogQuery>, HttpError> {
    let values = |key: &'static str| {
        form_urlencoded::parse(raw.as_bytes()).filter(move |(name, _)| name == key).map(|(_, value)| value.into_owned())
    };
    let first = |key| values(key).next().filter(|value| !value.is_empty());
    if values("query").next().is_none() {
        return Ok(None);
    }
    let malformed = |key, what| HttpError::new(StatusCode::BAD_REQUEST, format!("{key} must be {what}"));
    let time = |key| {
        first(key).map(|text| text.parse::<Timestamp>().map_err(|_| malformed(key, "an RFC 3339 time"))).transpose()
    };
    let number =
        |key| first(key).map(|text| text.parse::<i64>().map_err(|_| malformed(key, "a whole number"))).transpose();
    let since = time("sinceTime")?;
    let until = time("untilTime")?;
    let boot = number("boot")?;
    let tail_lines = number("tailLines")?;
    let require =
        |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| HttpError::new(StatusCode::NOT_ACCEPTABLE, rule));
    require(since.zip(until).is_none_or(|(since, until)| since <= until), "untilTime must be after sinceTime")?;
    require(boot.is_none_or(|boot| boot <= 0), "boot must be 0 or less")?;
    require(
        tail_lines.is_none_or(|lines| (0..=MAX_TAIL_LINES).contains(&lines)),
        "tailLines must be from 0 to 100000",
    )?;

    // Each value is joined to its option, so that none can be taken for another option.
    let filters = [
        since.map(|time| format!("--since=@{}", time.as_second().max(0))),
        until.map(|time| format!("--until=@{}", time.as_second().max(0))),
        boot.map(|boot| format!("--boot={boot}")),
        tail_lines.map(|lines| format!("--lines={lines}")),
        first("pattern").map(|pattern| format!("--grep={pattern}")),
    ];
    let filters: Vec<String> = filters.into_iter().flatten().collect();
    let names: Vec<String> = values("query").filter(|name| !name.trim().is_empty()).collect();
    if names.is_empty() {
        return Err(malformed("query", "a service or a file"));
    }
    if let Some(file) = names.iter().find(|name| name.contains('/')) {
        require(names.len() == 1, "a query for a file can name nothing else")?;
        require(filters.is_empty(), "a query for a file takes no options")?;
        return Ok(Some(LogQuery::File(file.clone())));
    }
    let is_service = |name: &String| {
        name.len() <= MAX_NAME_BYTES && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c))
    };
    require(names.len() <= MAX_SERVICES, "a query can name at most 4 services")?;
    require(names.iter().all(is_service), "a service's name has at most 256 letters, digits and characters of -_.:@")?;
    Ok(Some(LogQuery::Services { names, filters }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_become_single_arguments() {
        let query =
            parse("query=a&query=b%401&sinceTime=1970-01-01T01:01:00%2B01:00&boot=-1&tailLines=3&pattern=--x+y");
        let filters = ["--since=@60", "--boot=-1", "--lines=3", "--grep=--x y"].map(String::from).into();
        assert_eq!(query, Ok(Some(LogQuery::Services { names: vec!["a".into(), "b@1".into()], filters })));
        assert_eq!(parse("query=/a/b.log"), Ok(Some(LogQuery::File("/a/b.log".into()))));
        assert_eq!(parse("tailLines=1"), Ok(None));
    }

    #[test]
    fn a_bad_query_is_refused_with_the_kubelets_status() {
        let refusals = [
            ("query=+", 400),
            ("query=a&sinceTime=today", 400),
            ("query=a&tailLines=many", 400),
            ("query=a&tailLines=100001", 406),
            ("query=a&boot=1", 406),
            ("query=a*", 406),
            ("query=a&query=/b", 406),
            ("query=/b&pattern=x", 406),
            ("query=a&query=b&query=c&query=d&query=e", 406),
            ("query=a&sinceTime=2026-01-02T00:00:00Z&untilTime=2026-01-01T00:00:00Z", 406),
        ];
        for (query, status) in refusals {
            assert_eq!(parse(query).unwrap_err().status, status, "{query}");
        }
    }
}
