//! When a watch resumes, when it lists again, and at what pace, on a paused clock.

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::stream::MIN_WATCH_TIMEOUT;
use super::*;
use crate::client::fake::{Call, Server};
use crate::client::protobuf::samples::{field, frame, list};
use crate::client::{fake, protobuf};

const COLLECTION: &str = "spec.nodeName=n";
const ONE_OBJECT: &str = "metadata.name=n";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn list_at(version: u32) -> Value {
    json!({"metadata": {"resourceVersion": version.to_string()}, "items": [{"at": version}]})
}

/// The receiver gets each list that the watch returns.
fn start_reflector(api: &ApiClient, selector: &str) -> mpsc::UnboundedReceiver<Vec<Value>> {
    let (sender, lists) = mpsc::unbounded_channel();
    let mut reflector = Reflector::<Value>::new(api.clone(), "/things", selector);
    tokio::spawn(async move {
        loop {
            if let Change::Listed(all) = reflector.next().await {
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

/// An object's name, which is all that the protobuf tests read.
#[derive(Debug, PartialEq, serde::Deserialize)]
struct Name(String);

impl FromProtobuf for Name {
    const KIND: &str = "Pod";

    fn from_protobuf(object: &[u8]) -> Result<Self, Error> {
        protobuf::to_json(Self::KIND, object)?;
        Ok(Self(protobuf::decode::<protobuf::PartialObject>(object)?.metadata.name))
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_with_an_unknown_field_in_protobuf_is_read_again_in_json() {
    let (api, mut server) = fake::start();
    let (sender, mut changes) = mpsc::unbounded_channel();
    let mut reflector = Reflector::<Name>::new(api, "/things", ONE_OBJECT).in_protobuf();
    tokio::spawn(async move { while sender.send(reflector.next().await).is_ok() {} });
    expect(&mut server, "&limit=500").await.begin(200, "").await.write(&list("100", &[])).await;
    changes.recv().await;

    let later = [field(1, &field(6, b"101")), field(2, &field(99, b""))].concat();
    let mut in_protobuf = resume(&mut server, 100).await;
    in_protobuf.write(&frame("ADDED", &later)).await;
    let bookmark = json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "120"}}});
    resume(&mut server, 100).await.line(bookmark).await;
    resume(&mut server, 120).await;
    assert!(changes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn in_protobuf_a_list_counts_only_when_whole_and_an_expired_watch_lists_again() {
    let (api, mut server) = fake::start();
    let (sender, mut changes) = mpsc::unbounded_channel();
    let mut reflector = Reflector::<Name>::new(api, "/things", ONE_OBJECT).in_protobuf();
    tokio::spawn(async move { while sender.send(reflector.next().await).is_ok() {} });
    let object =
        |name: &str, version: &str| field(1, &[field(1, name.as_bytes()), field(6, version.as_bytes())].concat());
    let whole = list("100", &[object("a", "1"), object("b", "2")]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut gzip, &whole).unwrap();
    let compressed = gzip.finish().unwrap();

    let without_last_item = &whole[..whole.len() - 4 - field(2, &object("b", "2")).len()];
    let in_gzip = "Content-Encoding: gzip\r\n";
    for (headers, body) in
        [("", without_last_item), (in_gzip, &compressed[..compressed.len() - 1]), (in_gzip, &compressed)]
    {
        assert!(changes.is_empty());
        expect(&mut server, "&limit=500").await.begin(200, headers).await.write(body).await;
        sleep(Duration::from_millis(1)).await;
    }
    assert!(matches!(changes.recv().await, Some(Change::Listed(all)) if all == [Name("a".into()), Name("b".into())]));

    let mut stream = resume(&mut server, 100).await;
    stream.write(&[frame("DELETED", &object("a", "101")), frame("BOOKMARK", &object("", "120"))].concat()).await;
    assert!(matches!(changes.recv().await, Some(Change::Deleted(Name(name))) if name == "a"));
    drop(stream);
    // The status has only its code, 410.
    resume(&mut server, 120).await.write(&frame("ERROR", b"\x30\x9a\x03")).await;
    expect(&mut server, "&limit=500").await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_on_time_costs_one_request() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, COLLECTION);
    let mut stream = list_and_open(&mut server, 100).await;
    stream.line(json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "120"}}})).await;
    sleep(seconds(stream.path.rsplit_once('=').unwrap().1.parse().unwrap())).await;
    drop(stream);
    resume(&mut server, 120).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_was_cut_resumes_without_a_list() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, COLLECTION);
    drop(list_and_open(&mut server, 100).await);
    expect(&mut server, "&limit=1&").await.reply(200, list_at(100)).await;
    resume(&mut server, 100).await;

    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, ONE_OBJECT);
    drop(list_and_open(&mut server, 100).await);
    resume(&mut server, 100).await;
}

#[tokio::test(start_paused = true)]
async fn a_revision_that_went_back_is_announced_and_listed() {
    let (api, mut server) = fake::start();
    let restores = api.restores.subscribe();
    let mut lists = start_reflector(&api, COLLECTION);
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
    let _lists = start_reflector(&api, ONE_OBJECT);
    let _stream = list_and_open(&mut server, 100).await;
    api.restores.announce("a test");
    let began = Instant::now();
    list_and_open(&mut server, 50).await;
    assert!(began.elapsed() < MIN_WATCH_TIMEOUT);
}

/// The restored cluster's revision may have passed ours by the time that it answers.
#[tokio::test(start_paused = true)]
async fn an_outage_is_followed_by_a_list_and_a_busy_server_is_not() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, ONE_OBJECT);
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
    let _lists = start_reflector(&api, ONE_OBJECT);
    let mut stream = list_and_open(&mut server, 100).await;
    stream.line(json!({"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 20}}})).await;
    assert!(server.within(seconds(19)).await.is_none());
    resume(&mut server, 100).await;
}

#[tokio::test(start_paused = true)]
async fn repeated_410s_slow_the_lists_down_to_one_in_30_seconds() {
    for lifetime in [0, 2] {
        let (api, mut server) = fake::start();
        let _lists = start_reflector(&api, COLLECTION);
        let began = Instant::now();
        let mut times = Vec::new();
        for _ in 0..9 {
            let mut stream = list_and_open(&mut server, 100).await;
            times.push(began.elapsed());
            sleep(seconds(lifetime)).await;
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
    let mut lists = start_reflector(&api, COLLECTION);
    let first_page = json!({"metadata": {"resourceVersion": "1", "continue": "more"}, "items": [{}]});
    server.next().await.reply(200, first_page).await;
    expect(&mut server, "&continue=more&").await.reply(410, json!({})).await;
    let whole = server.next().await;
    assert_eq!(whole.path, "/things?fieldSelector=spec.nodeName%3Dn");
    whole.reply(200, list_at(7)).await;
    assert_eq!(lists.recv().await, Some(vec![json!({"at": 7})]));
}

#[tokio::test(start_paused = true)]
async fn changes_arrive_in_order_and_the_watch_resumes_after_the_last_whole_one() {
    let (api, mut server) = fake::start();
    let mut reflector = Reflector::<Value>::new(api, "/things", ONE_OBJECT);
    let (sender, mut changes) = mpsc::unbounded_channel();
    tokio::spawn(async move { while sender.send(reflector.next().await).is_ok() {} });
    let mut stream = list_and_open(&mut server, 100).await;
    let object = |version: u32| json!({"metadata": {"resourceVersion": version.to_string()}});
    for (kind, version) in [("ADDED", 101), ("BOOKMARK", 102), ("MODIFIED", 103), ("DELETED", 104)] {
        let line = format!("{}\n", json!({"type": kind, "object": object(version)}));
        for piece in line.as_bytes().chunks(20) {
            stream.write(piece).await;
            sleep(Duration::from_millis(1)).await;
        }
    }
    stream.write(json!({"type": "ADDED", "object": object(105)}).to_string().as_bytes()).await;
    drop(stream);
    let _stream = resume(&mut server, 104).await;
    assert!(matches!(changes.try_recv(), Ok(Change::Listed(_))));
    assert!(matches!(changes.try_recv(), Ok(Change::Applied(found)) if found == object(101)));
    assert!(matches!(changes.try_recv(), Ok(Change::Applied(found)) if found == object(103)));
    assert!(matches!(changes.try_recv(), Ok(Change::Deleted(found)) if found == object(104)));
    assert!(changes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn watches_that_end_at_once_back_off_until_one_lasts() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, ONE_OBJECT);
    let mut stream = list_and_open(&mut server, 100).await;
    let mut delays = Vec::new();
    for _ in 0..12 {
        drop(stream);
        let ended = Instant::now();
        stream = resume(&mut server, 100).await;
        delays.push(ended.elapsed());
    }
    assert!((50..=76).contains(&delays[0].as_millis()), "{delays:?}");
    assert!((7000..=10_501).contains(&delays[11].as_millis()), "{delays:?}");

    sleep(seconds(2)).await;
    for limit in [1, 100] {
        drop(stream);
        let call = server.within(Duration::from_millis(limit)).await.expect("the back-off was not reset");
        stream = call.begin(200, "").await;
    }
}

#[tokio::test(start_paused = true)]
async fn failed_lists_back_off_and_a_list_is_returned_only_with_all_its_pages() {
    let (api, mut server) = fake::start();
    let mut lists = start_reflector(&api, COLLECTION);
    let first_page = json!({"metadata": {"resourceVersion": "7", "continue": "more"}, "items": [{"at": 1}]});
    for _ in 0..10 {
        expect(&mut server, "&continue=&").await.reply(200, first_page.clone()).await;
        expect(&mut server, "&continue=more&").await.reply(500, json!({})).await;
    }
    assert!(server.within(seconds(6)).await.is_none());
    assert!(lists.is_empty());
    expect(&mut server, "&continue=&").await.reply(200, first_page).await;
    expect(&mut server, "&continue=more&").await.reply(200, list_at(7)).await;
    assert_eq!(lists.recv().await, Some(vec![json!({"at": 1}), json!({"at": 7})]));
}

#[tokio::test(start_paused = true)]
async fn each_page_is_handed_over_before_the_next_is_read_and_a_failure_begins_another_list() {
    let (api, mut server) = fake::start();
    let mut reflector = Reflector::<Value>::new(api, "/things", COLLECTION);
    let (sender, mut pages) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            if let Ok(Change::Listed(page)) = reflector.try_next_in_pages().await {
                sender.send((page.objects[0]["at"].clone(), page.is_first, page.is_last)).unwrap();
            }
        }
    });
    let first_page = json!({"metadata": {"resourceVersion": "7", "continue": "more"}, "items": [{"at": 1}]});
    for (code, second_page) in [(500, json!({})), (200, list_at(7))] {
        expect(&mut server, "&continue=&").await.reply(200, first_page.clone()).await;
        assert_eq!(pages.recv().await, Some((json!(1), true, false)));
        expect(&mut server, "&continue=more&").await.reply(code, second_page).await;
    }
    assert_eq!(pages.recv().await, Some((json!(7), false, true)));
    resume(&mut server, 7).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_the_server_never_ends_is_given_up_and_checked() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, COLLECTION);
    let stream = list_and_open(&mut server, 100).await;
    let timeout = seconds(stream.path.rsplit_once('=').unwrap().1.parse().unwrap());
    assert!(server.within(timeout + seconds(29)).await.is_none());
    let check = server.within(seconds(3)).await.unwrap();
    assert!(check.path.ends_with("&limit=1"), "{}", check.path);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_event_is_followed_by_a_list() {
    let (api, mut server) = fake::start();
    let _lists = start_reflector(&api, ONE_OBJECT);
    let mut stream = list_and_open(&mut server, 100).await;
    stream.write(b"<html>\n").await;
    list_and_open(&mut server, 200).await;
}
