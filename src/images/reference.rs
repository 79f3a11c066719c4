//! Image names: `[registry/]path[:tag][@digest]`.

#[derive(Debug, PartialEq)]
pub struct Reference {
    /// With its registry, as credentials are matched: `docker.io/library/busybox`.
    pub repository: String,
    /// As written, with `:latest` where neither tag nor digest is. The runtime resolves short names by its own rules.
    pub pullable: String,
    pub is_latest: bool,
}

impl Reference {
    pub fn parse(image: &str) -> Result<Self, &'static str> {
        let (named, digest) = image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) = match named.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (named, None),
        };
        let (registry, path) = match name.split_once('/') {
            Some((first, path))
                if first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_ascii_uppercase()) =>
            {
                (first, path)
            }
            _ => ("docker.io", name),
        };
        if path.contains(|c: char| c.is_ascii_uppercase()) {
            return Err("the repository name must be lower-case");
        }
        if name.len() > 255
            || !is_registry(registry)
            || !path.split('/').all(is_path_part)
            || !tag.is_none_or(is_tag)
            || !digest.is_none_or(is_digest)
        {
            return Err("invalid reference format");
        }
        let registry = if registry == "index.docker.io" { "docker.io" } else { registry };
        let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
        let is_bare = tag.or(digest).is_none();
        Ok(Self {
            repository: format!("{registry}/{library}{path}"),
            pullable: if is_bare { format!("{image}:latest") } else { image.into() },
            is_latest: is_bare || tag == Some("latest"),
        })
    }
}

fn is_registry(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && url::Url::parse(&format!("https://{text}")).is_ok()
}

fn is_path_part(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| [".", "_", "__"].contains(&run) || run.chars().all(|c| c == '-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128 && text.starts_with(is_word) && text.chars().all(|c| is_word(c) || ".-".contains(c))
}

fn is_digest(text: &str) -> bool {
    let Some((algorithm, hex)) = text.split_once(':') else { return false };
    matches!((algorithm, hex.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
        && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let digested = format!("a.example/b@sha256:{}", "0".repeat(64));
        let cases = [
            ("busybox", "docker.io/library/busybox", "busybox:latest", true),
            ("me/a__b--c:latest", "docker.io/me/a__b--c", "me/a__b--c:latest", true),
            ("localhost:5000/x", "localhost:5000/x", "localhost:5000/x:latest", true),
            ("[::1]:5000/x/y:V1.2", "[::1]:5000/x/y", "[::1]:5000/x/y:V1.2", false),
            (&digested, "a.example/b", &digested, false),
        ];
        for (image, repository, pullable, is_latest) in cases {
            assert_eq!(
                Reference::parse(image),
                Ok(Reference { repository: repository.into(), pullable: pullable.into(), is_latest })
            );
        }
        for image in
            ["", "UPPER/Case::1", "a/B", "a b", "a:", "a//b", "a..b", "a@sha256:12", "http://a.example/b", "a:-t"]
        {
            assert!(Reference::parse(image).is_err(), "{image}");
        }
    }
}
