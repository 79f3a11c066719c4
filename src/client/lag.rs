//! The API server's authorizer and its admission each learn of a pod by a watch of their own. So for a moment, they
//! may deny a quick node what a new pod refers to, or say that there is no such pod.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::Error;
use crate::flow_control::BackOff;

pub const LONGEST: Duration = Duration::from_secs(1);

/// Asks again for as long as a refusal with one of these codes may only be lag.
pub async fn outwait<T, F>(codes: &[StatusCode], ask: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    let mut back_off = BackOff::new(Duration::from_millis(5), LONGEST);
    loop {
        match ask().await {
            Err(error) if codes.iter().any(|code| error.is(*code)) && started.elapsed() < LONGEST => {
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
        let ask = || async {
            let code = answers.borrow_mut().next().unwrap();
            if code.is_success() { Ok(()) } else { Err(Error::Refused { code, message: code.as_str().into() }) }
        };
        outwait(&[StatusCode::FORBIDDEN, StatusCode::NOT_FOUND], ask).await.map_err(|e| e.to_string().parse().unwrap())
    }

    #[tokio::test]
    async fn a_refusal_counts_once_it_cannot_be_lag() {
        assert_eq!(outcome([403, 404, 200].into_iter()).await, Ok(()));
        assert_eq!(outcome([403, 400, 200].into_iter()).await, Err(400));
        assert_eq!(outcome(std::iter::repeat(404)).await, Err(404));
    }
}
