//! When a watch resumes, when it lists again, and at what pace, on a paused clock.

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::*;
use crate::client::fake;
use crate::client::fake::{Call, Server};

const COLLECTION: &str = "spec.nodeName=n";
const ONE_OBJECT: &str = "metadata.name=n";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn list_at(version: u32) -> Value {
    json!({"metadata": {"resourceVersion": version.to_string()}, "items": [{"at": version}]})
}

/// The receiver gets each list that the watch returns.
fn follow(api: &ApiClient, selector: &str) -> mpsc::UnboundedReceiver<Vec<Value>> {
    let (sender, lists) = mpsc::unbounded_channel();
    let mut watch = Watch::<Value>::new(api.clone(), "/things", selector);
    tokio::spawn(async move {
        loop {
            if let Change::Listed(all) = watch.next().await {
                sender.send(all).ok();
            }
        }
    });
    lists
}

async fn expect(server: &mut Server, part: &str) -> Call {
    let call = server.next().await;
    assert!(format!("{}&", call.path).contains(part), "wanted {part}, got {}", call.path);
    call
}

/// Answers a whole, consistent list and the watch that follows it.
async fn list_and_open(server: &mut Server, version: u32) -> Call {
    expect(server, "&limit=500&continue=&").await.reply(200, list_at(version)).await;
    resume(server, version).await
}

async fn resume(server: &mut Server, version: u32) -> Call {
    expect(server, &format!("&resourceVersion={version}&timeoutSeconds")).await.begin(200, "").await
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_on_time_costs_one_request() {
    let (api, mut server) = fake::start();
    let _lists = follow(&api, COLLECTION);
    let mut stream = list_and_open(&mut server, 100).await;
    stream.line(json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "120"}}})).await;
    sleep(seconds(stream.path.rsplit_once('=').unwrap().1.parse().unwrap())).await;
    drop(stream);
    resume(&mut server, 120).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_was_cut_resumes_without_a_list() {
    let (api, mut server) = fake::start();
    let _lists = follow(&api, COLLECTION);
    drop(list_and_open(&mut server, 100).await);
    expect(&mut server, "&limit=1&").await.reply(200, list_at(100)).await;
    resume(&mut server, 100).await;

    let (api, mut server) = fake::start();
    let _lists = follow(&api, ONE_OBJECT);
    drop(list_and_open(&mut server, 100).await);
    resume(&mut server, 100).await;
}

#[tokio::test(start_paused = true)]
async fn a_revision_that_went_back_is_announced_and_listed() {
    let (api, mut server) = fake::start();
    let restores = api.restores.subscribe();
    let mut lists = follow(&api, COLLECTION);
    drop(list_and_open(&mut server, 100).await);
    expect(&mut server, "&limit=1&").await.reply(200, list_at(99)).await;
    let _stream = list_and_open(&mut server, 99).await;
    assert!(restores.has_changed().unwrap());
    assert_eq!([lists.recv().await, lists.recv().await], [100, 99].map(|at| Some(vec![json!({"at": at})])));
    assert!(server.within(seconds(200)).await.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_announced_restore_ends_an_open_watch() {
    let (api, mut server) = fake::start();
    let _lists = follow(&api, ONE_OBJECT);
    let _stream = list_and_open(&mut server, 100).await;
    api.restores.announce("a test");
    let began = Instant::now();
    list_and_open(&mut server, 50).await;
    assert!(began.elapsed() < WATCH_PERIOD);
}

/// The restored cluster's revision may have passed ours by the time that it answers.
#[tokio::test(start_paused = true)]
async fn an_outage_is_followed_by_a_list_and_a_busy_server_is_not() {
    let (api, mut server) = fake::start();
    let _lists = follow(&api, ONE_OBJECT);
    drop(list_and_open(&mut server, 100).await);
    expect(&mut server, "watch=true").await.reply_busy(429, 30).await;
    assert!(server.within(seconds(29)).await.is_none());
    drop(expect(&mut server, "watch=true").await);
    drop(list_and_open(&mut server, 200).await);
    expect(&mut server, "watch=true").await.reply(502, json!({})).await;
    list_and_open(&mut server, 300).await;
}

#[tokio::test(start_paused = true)]
async fn the_time_in_an_error_event_is_obeyed() {
    let (api, mut server) = fake::start();
    let _lists = follow(&api, ONE_OBJECT);
    let mut stream = list_and_open(&mut server, 100).await;
    stream.line(json!({"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 20}}})).await;
    assert!(server.within(seconds(19)).await.is_none());
    resume(&mut server, 100).await;
}

#[tokio::test(start_paused = true)]
async fn repeated_410s_slow_the_lists_down_to_one_in_30_seconds() {
    for life in [0, 2] {
        let (api, mut server) = fake::start();
        let _lists = follow(&api, COLLECTION);
        let began = Instant::now();
        let mut times = Vec::new();
        for _ in 0..9 {
            let mut stream = list_and_open(&mut server, 100).await;
            times.push(began.elapsed());
            sleep(seconds(life)).await;
            stream.line(json!({"type": "ERROR", "object": {"code": 410}})).await;
        }
        assert!(times[1] >= Duration::from_millis(800) && times[4] >= seconds(12), "{times:?}");
        assert!(times[8] - times[7] >= seconds(30), "{times:?}");

        let mut stream = list_and_open(&mut server, 100).await;
        sleep(seconds(60)).await;
        stream.line(json!({"type": "ERROR", "object": {"code": 410}})).await;
        assert!(server.within(seconds(2)).await.is_some(), "a watch that lasted has not reset the pace");
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_whose_pages_expire_is_taken_in_one_piece() {
    let (api, mut server) = fake::start();
    let mut lists = follow(&api, COLLECTION);
    let first_page = json!({"metadata": {"resourceVersion": "1", "continue": "more"}, "items": [{}]});
    server.next().await.reply(200, first_page).await;
    expect(&mut server, "&continue=more&").await.reply(410, json!({})).await;
    let whole = server.next().await;
    assert_eq!(whole.path, "/things?fieldSelector=spec.nodeName%3Dn");
    whole.reply(200, list_at(7)).await;
    assert_eq!(lists.recv().await, Some(vec![json!({"at": 7})]));
}
