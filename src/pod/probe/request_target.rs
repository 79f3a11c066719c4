//! What the kubelet asks a server for, given the `path` of a probe. Dots and repeated slashes stay as they are.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const UNFIT_FOR_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>');
const UNFIT_FOR_PATH: &AsciiSet = &UNFIT_FOR_QUERY.add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
const UNFIT_FOR_TEXT: &AsciiSet = &UNFIT_FOR_PATH.add(b'%').add(b'?').add(b'#');

pub fn of(written: &str) -> String {
    let (reference, _fragment) = written.split_once('#').unwrap_or((written, ""));
    let (path, query) = reference.split_at(reference.find('?').unwrap_or(reference.len()));
    let is_escape = |after: &str| after.get(..2).is_some_and(|digits| hex::decode(digits).is_ok());
    let target = if path.split('%').skip(1).all(is_escape) {
        let path = utf8_percent_encode(without_host(path), UNFIT_FOR_PATH);
        format!("{path}{}", utf8_percent_encode(query, UNFIT_FOR_QUERY))
    } else {
        // What is no URL is taken as the plain text of a path.
        utf8_percent_encode(written, UNFIT_FOR_TEXT).to_string()
    };
    if target.starts_with('/') { target } else { format!("/{target}") }
}

/// The probe's own host takes the place of one in its path.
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
            assert_eq!(super::of(written), sent);
        }
    }
}
