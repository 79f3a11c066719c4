//! Turns the `path` of an httpGet handler into the request target that the kubelet sends. Dots and repeated slashes
//! stay as they are.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const ESCAPED_IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_QUERY.add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
const ESCAPED_IN_TEXT: &AsciiSet = &ESCAPED_IN_PATH.add(b'%').add(b'?').add(b'#');

pub fn from_path(written: &str) -> String {
    let (reference, _fragment) = written.split_once('#').unwrap_or((written, ""));
    let (path, query) = reference.split_at(reference.find('?').unwrap_or(reference.len()));
    let is_escape = |after: &str| after.get(..2).is_some_and(|digits| hex::decode(digits).is_ok());
    let target = if path.split('%').skip(1).all(is_escape) {
        let path = utf8_percent_encode(without_host(path), ESCAPED_IN_PATH);
        format!("{path}{}", utf8_percent_encode(query, ESCAPED_IN_QUERY))
    } else {
        // A path with an invalid escape is not a URL, so it is escaped as plain text.
        utf8_percent_encode(written, ESCAPED_IN_TEXT).to_string()
    };
    if target.starts_with('/') { target } else { format!("/{target}") }
}

/// Strips a scheme and a host from the path, because the probe's own host takes their place.
fn without_host(path: &str) -> &str {
    let after_scheme = ["http:", "https:"].iter().find_map(|scheme| path.strip_prefix(scheme)).unwrap_or(path);
    match after_scheme.strip_prefix("//") {
        Some(rest) if !rest.starts_with('/') => &rest[rest.find('/').unwrap_or(rest.len())..],
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_sent_as_the_kubelet_sends_it() {
        for (written, sent) in [
            ("", "/"),
            ("healthz", "/healthz"),
            ("/a/../b/./c//d", "/a/../b/./c//d"),
            ("/a%2Fb/%2e%2e?x=%20&y='z'#top", "/a%2Fb/%2e%2e?x=%20&y='z'"),
            ("/a b\\\u{e9}\r\n", "/a%20b%5C%C3%A9%0D%0A"),
            ("/100%?x", "/100%25%3Fx"),
            ("?x=1", "/?x=1"),
            ("//host/a", "/a"),
            ("http://host:80/a?b", "/a?b"),
        ] {
            assert_eq!(super::from_path(written), sent);
        }
    }
}
