//! Retries requests that the API server denies only because it has yet to learn of a new pod.
//!
//! Its Node authorizer and its admission plugins each learn of pods through a watch of their own. So for a moment they
//! may deny the node an object that a new pod refers to, or say that the pod does not exist.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::Error;
use crate::flow_control::BackOff;

/// A denial that lasts longer than this is taken to be real.
pub const MAX_LAG: Duration = Duration::from_secs(1);

/// Retries `request` for up to [`MAX_LAG`] while it fails with one of these codes.
pub async fn retry<T, F>(codes: &[StatusCode], request: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    let mut back_off = BackOff::new(Duration::from_millis(5), MAX_LAG);
    loop {
        match request().await {
            Err(error) if codes.iter().any(|code| error.is(*code)) && started.elapsed() < MAX_LAG => {
                back_off.wait().await;
            }
            other => return other,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    async fn outcome(answers: impl Iterator<Item = u16>) -> Result<(), u16> {
        let answers = RefCell::new(answers.map(|code| StatusCode::from_u16(code).unwrap()));
        let request = || async {
            let code = answers.borrow_mut().next().unwrap();
            if code.is_success() { Ok(()) } else { Err(Error::Refused { code, message: code.as_str().into() }) }
        };
        retry(&[StatusCode::FORBIDDEN, StatusCode::NOT_FOUND], request)
            .await
            .map_err(|e| e.to_string().parse().unwrap())
    }

    #[tokio::test]
    async fn a_refusal_counts_once_it_cannot_be_lag() {
        assert_eq!(outcome([403, 404, 200].into_iter()).await, Ok(()));
        assert_eq!(outcome([403, 400, 200].into_iter()).await, Err(400));
        assert_eq!(outcome(std::iter::repeat(404)).await, Err(404));
    }
}
