//! Parses image names, which have the form `[registry/]path[:tag][@digest]`.

use keelet_model::PullPolicy;

/// A valid image name.
#[derive(Debug, PartialEq)]
pub struct ImageReference {
    /// The repository with its registry, as credentials are matched against it: `docker.io/library/busybox`.
    pub repository: String,
    /// The name as written, with `:latest` added if it has neither a tag nor a digest. The registry is not added,
    /// because the runtime resolves short names by its own rules.
    pub pullable: String,
    /// Whether the tag is `latest`, as written or by default.
    pub is_latest: bool,
}

/// Why a text is not an image name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ReferenceError {
    #[error("the repository name must be lower-case")]
    UpperCase,
    #[error("invalid reference format")]
    InvalidFormat,
}

impl ImageReference {
    /// Whether the registry is asked even if the node has the image.
    pub fn is_always_pulled(&self, policy: PullPolicy) -> bool {
        policy == PullPolicy::Always || (policy == PullPolicy::ByTag && self.is_latest)
    }

    pub fn parse(image: &str) -> Result<Self, ReferenceError> {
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
            return Err(ReferenceError::UpperCase);
        }
        if name.len() > 255
            || !is_registry(registry)
            || !path.split('/').all(is_path_part)
            || !tag.is_none_or(is_tag)
            || !digest.is_none_or(is_digest)
        {
            return Err(ReferenceError::InvalidFormat);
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
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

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
                ImageReference::parse(image),
                Ok(ImageReference { repository: repository.into(), pullable: pullable.into(), is_latest })
            );
        }
        for image in
            ["", "UPPER/Case::1", "a/B", "a b", "a:", "a//b", "a..b", "a@sha256:12", "http://a.example/b", "a:-t"]
        {
            assert!(ImageReference::parse(image).is_err(), "{image}");
        }
    }

    const REGISTRY: &str = "localhost|[a-w]{1,6}\\.example(:[1-9][0-9]{0,3})?";
    const PATH: &str = "[a-z0-9]{1,4}((\\.|_|__|-{1,3}|/)[a-z0-9]{1,4}){0,3}";

    /// Whatever is accepted can be pulled, and names the same repository when it is parsed again.
    fn assert_consistent(image: &str) {
        let Ok(parsed) = ImageReference::parse(image) else { return };
        assert!(image.bytes().all(|byte| byte.is_ascii_graphic()), "{image:?}");
        assert!(parsed.pullable.starts_with(image) && !parsed.repository.contains('@'), "{parsed:?}");
        assert_eq!(ImageReference::parse(&parsed.pullable).as_ref(), Ok(&parsed));
        assert_eq!(ImageReference::parse(&parsed.repository).map(|again| again.repository), Ok(parsed.repository));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(12),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_arbitrary_names_are_refused_or_consistent(
            text in any::<String>(),
            near_miss in "[abA01./:@_\\[\\]-]{0,16}",
        ) {
            assert_consistent(&text);
            assert_consistent(&near_miss);
        }

        #[test]
        fn fuzz_valid_names_keep_their_parts_and_mutated_ones_stay_consistent(
            registry in REGISTRY,
            path in PATH,
            tag in "(:latest|:[A-Za-z0-9_][A-Za-z0-9_.-]{0,8})?",
            digest in "(@sha256:[0-9a-f]{64})?",
            edits in vec((any::<usize>(), any::<char>()), 1..3),
        ) {
            let mut image = format!("{registry}/{path}{tag}{digest}");
            let parsed = ImageReference::parse(&image).unwrap();
            prop_assert_eq!(parsed.repository, format!("{registry}/{path}"));
            prop_assert_eq!(parsed.is_latest, tag == ":latest" || (tag.is_empty() && digest.is_empty()));
            for (position, character) in edits {
                image.insert(image.floor_char_boundary(position % image.len()), character);
                assert_consistent(&image);
            }
        }
    }
}
