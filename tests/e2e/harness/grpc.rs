//! A gRPC client and a server for Unix sockets, which take messages as bytes.

use std::convert::Infallible;

use futures::StreamExt;
use futures::stream::{BoxStream, iter};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;

use super::{attempt, authority};

/// A length-delimited field of a message: a string, or another message.
pub fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(content.as_ref().len(), &mut bytes).unwrap();
    [&bytes, content.as_ref()].concat()
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// The answer's message, or the headers of a refusal. Like many clients, it gives the socket's path as the authority.
pub fn call(socket: &str, method: &str, message: &[u8]) -> Result<Vec<u8>, String> {
    call_as(socket, socket, method, message)
}

/// For servers that take no path as the authority.
pub fn call_as(authority: &str, socket: &str, method: &str, message: &[u8]) -> Result<Vec<u8>, String> {
    let curl = format!(
        "curl -sS -m 60 -D /dev/stderr --http2-prior-knowledge --unix-socket {socket} -H 'Host: {authority}' \
         --data-binary @- -H 'content-type: application/grpc' -H 'te: trailers' http://localhost/{method}"
    );
    let output = attempt(&format!("set -o pipefail; {{ {curl} 2>&1 >&3 | cat >&2; }} 3>&1"), &framed(message));
    let headers = String::from_utf8_lossy(&output.stderr).into_owned();
    if headers.contains("grpc-status: 0") { Ok(output.stdout[5..].into()) } else { Err(headers) }
}

/// The values of a message's field 1.
pub fn first_fields(message: &[u8]) -> Vec<Vec<u8>> {
    #[derive(Message)]
    struct List {
        #[prost(bytes = "vec", repeated, tag = "1")]
        all: Vec<Vec<u8>>,
    }
    List::decode(message).unwrap().all
}

pub fn contains(message: &[u8], part: &[u8]) -> bool {
    message.windows(part.len()).any(|window| window == part)
}

pub type Answers = BoxStream<'static, Vec<u8>>;

pub fn once(message: Vec<u8>) -> Answers {
    iter([message]).boxed()
}

/// Serves until the result is dropped, which leaves the socket behind. `answer` gets a call's path and its message.
pub fn serve(
    socket: &str,
    answer: impl Fn(&str, &[u8]) -> Answers + Clone + Send + Sync + 'static,
) -> tokio::runtime::Runtime {
    let server = tokio::runtime::Runtime::new().unwrap();
    std::fs::remove_file(socket).ok();
    let listener = server.block_on(async { tokio::net::UnixListener::bind(socket).unwrap() });
    let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let answer = answer.clone();
        async move {
            let path = request.uri().path().to_owned();
            let question = request.collect().await.unwrap().to_bytes().slice(5..);
            let trailers = Frame::trailers(http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]));
            let frames = answer(&path, &question).map(|message| Frame::data(Bytes::from(framed(&message))));
            let body = StreamBody::new(frames.chain(iter([trailers])).map(Ok::<_, Infallible>));
            http::Response::builder().header("content-type", "application/grpc").body(body)
        }
    });
    server.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let http2 = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let (from_client, to_client) = stream.into_split();
            let stream = tokio::io::join(authority::rewrite(from_client), to_client);
            tokio::spawn(http2.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    server
}

/// Calls the PodResources API of `node-a`.
pub fn pod_resources(method: &str, question: &[u8]) -> Vec<u8> {
    call("/var/lib/kubelet/pod-resources/kubelet.sock", &format!("v1.PodResourcesLister/{method}"), question).unwrap()
}
