//! Deadlines and retries of requests, on a paused clock.

use super::*;
use crate::client::fake;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

async fn request(api: ApiClient, method: &'static str) -> Result<(), Error> {
    match method {
        "GET" => api.get::<Value>("/x").await.map(drop),
        "POST" => api.create::<Value>("/x", &json!({"a": 1})).await.map(drop),
        "PATCH" => api.patch::<Value>("/x", &json!({"a": 1})).await.map(drop),
        _ => api.delete("/x", "u").await,
    }
}

const METHODS: [&str; 4] = ["GET", "POST", "PATCH", "DELETE"];

#[tokio::test(start_paused = true)]
async fn a_request_may_take_as_long_as_the_api_server_allows() {
    let (api, mut server) = fake::start();
    for method in METHODS {
        let outcome = tokio::spawn(request(api.clone(), method));
        let call = server.next().await;
        sleep(seconds(60)).await;
        call.reply(200, json!({})).await;
        assert_eq!(outcome.await.unwrap(), Ok(()), "{method}");
    }
    let outcome = tokio::spawn(request(api.clone(), "GET"));
    let _unanswered = server.next().await;
    assert_eq!(outcome.await.unwrap(), Err(Error::Unreachable("no answer within 70s".into())));
    assert!(api.reachability().unwrap().outage().is_some());
}

#[tokio::test(start_paused = true)]
async fn every_verb_is_sent_again_after_the_time_that_the_server_names() {
    let (api, mut server) = fake::start();
    for method in METHODS {
        for code in [429, 500, 503, 504] {
            let outcome = tokio::spawn(request(api.clone(), method));
            let first = server.next().await;
            let body = first.body.clone();
            first.reply_busy(code, 90).await;
            assert!(server.within(seconds(89)).await.is_none(), "{method} {code}");
            let second = server.next().await;
            assert_eq!((second.method.as_str(), &second.body), (method, &body));
            second.reply(200, json!({})).await;
            assert_eq!(outcome.await.unwrap(), Ok(()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_refusal_is_returned_only_when_the_caller_may_ask_again() {
    let (api, mut server) = fake::start();
    let outcome = tokio::spawn(request(api, "GET"));
    for _ in 0..=MAX_RETRIES {
        server.next().await.reply_busy(429, 5).await;
    }
    let refused_at = Instant::now();
    assert!(outcome.await.unwrap().unwrap_err().is(StatusCode::TOO_MANY_REQUESTS));
    assert!(refused_at.elapsed() >= seconds(5));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_names_no_time_is_the_callers_to_handle() {
    let (api, mut server) = fake::start();
    let outcome = tokio::spawn(request(api, "POST"));
    server.next().await.reply(500, json!({"message": "broken"})).await;
    assert_eq!(outcome.await.unwrap().unwrap_err().to_string(), "broken");
}

#[tokio::test(start_paused = true)]
async fn an_offline_copy_stands_in_for_a_server_that_only_asks_to_wait() {
    let (api, mut server) = fake::start();
    let outcome = tokio::spawn(async move { api.unless_unreachable(api.get::<Value>("/x")).await });
    server.next().await.reply_busy(503, 30).await;
    assert_eq!(outcome.await.unwrap(), None);
}
