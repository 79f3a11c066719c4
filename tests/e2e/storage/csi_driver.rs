//! A CSI driver whose volumes are bind mounts. It goes by field numbers, and so shares nothing with keelet's protos.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::encoding::{decode_varint, encode_varint};

use super::*;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl Message {
    fn with_number(mut self, field: u64, value: u64) -> Self {
        encode_varint(field << 3, &mut self.0);
        encode_varint(value, &mut self.0);
        self
    }

    fn with(mut self, field: u64, value: impl AsRef<[u8]>) -> Self {
        encode_varint(field << 3 | 2, &mut self.0);
        encode_varint(value.as_ref().len() as u64, &mut self.0);
        self.0.extend(value.as_ref());
        self
    }

    /// Each value of a field. Numbers come as text.
    fn all(&self, field: u64) -> Vec<Self> {
        let mut rest = &self.0[..];
        let mut found = Vec::new();
        while let (Ok(tag), Ok(number)) = (decode_varint(&mut rest), decode_varint(&mut rest)) {
            let value = if tag & 7 == 0 {
                number.to_string().into()
            } else {
                rest.split_off(..number as usize).unwrap().into()
            };
            found.extend((tag >> 3 == field).then_some(Self(value)));
        }
        found
    }

    pub fn text(&self, path: &[u64]) -> String {
        String::from_utf8(path.iter().fold(self.clone(), |outer, field| outer.all(*field).pop().unwrap_or_default()).0)
            .unwrap()
    }

    pub fn map(&self, field: u64) -> Value {
        json!(self.all(field).iter().map(|entry| (entry.text(&[1]), entry.text(&[2]))).collect::<BTreeMap<_, _>>())
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Runs after a call has had its effect, and returns the gRPC code to answer with.
type Fault = Box<dyn FnMut(&str) -> u32 + Send>;

pub struct Driver {
    pub name: String,
    /// Has a directory, or a link to a device, for each handle.
    pub home: String,
    pub max_volumes: Mutex<u64>,
    calls: Mutex<Vec<(String, Message)>>,
    fault: Mutex<Fault>,
}

impl Driver {
    /// It serves until the tests end. Returns once the CSINode lists it.
    pub fn start(ns: &Space) -> Arc<Self> {
        Self::named(format!("{}.example.com", ns.name))
    }

    pub fn named(name: String) -> Arc<Self> {
        let home = sh("mktemp -d");
        let driver = Arc::new(Self {
            name,
            home,
            max_volumes: Mutex::new(9),
            calls: Mutex::default(),
            fault: Mutex::new(Box::new(|_| 0)),
        });
        let serving = driver.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serving.serve()));
        until("the driver's registration", || !driver.entry().is_null());
        driver
    }

    pub fn socket(&self) -> String {
        format!("/var/lib/kubelet/plugins_registry/{}.sock", self.name)
    }

    pub fn entry(&self) -> Value {
        let node = api::get(&format!("/apis/storage.k8s.io/v1/csinodes/{NODE}"));
        items(&node["spec"]["drivers"]).iter().find(|entry| entry["name"] == self.name).cloned().unwrap_or_default()
    }

    pub fn calls(&self, method: &str) -> Vec<Message> {
        self.calls
            .lock()
            .unwrap()
            .iter()
            .filter(|(name, _)| name == method)
            .map(|(_, question)| question.clone())
            .collect()
    }

    pub fn inject(&self, fault: impl FnMut(&str) -> u32 + Send + 'static) {
        *self.fault.lock().unwrap() = Box::new(fault);
    }

    async fn serve(self: Arc<Self>) {
        let listener = tokio::net::UnixListener::bind(self.socket()).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let driver = self.clone();
            let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
                let driver = driver.clone();
                async move {
                    let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
                    let question = Message(request.collect().await?.to_bytes()[5..].into());
                    let Message(answer) = driver.answer(&method, &question);
                    driver.calls.lock().unwrap().push((method.clone(), question));
                    let status =
                        (http::HeaderName::from_static("grpc-status"), driver.fault.lock().unwrap()(&method).into());
                    let frame = Bytes::from([&[0][..], &(answer.len() as u32).to_be_bytes(), &answer].concat());
                    let body = Full::new(frame)
                        .with_trailers(async { Some(Ok::<_, Infallible>([status].into_iter().collect())) });
                    Ok::<_, hyper::Error>(
                        http::Response::builder().header("content-type", "application/grpc").body(body).unwrap(),
                    )
                }
            });
            let (reader, writer) = stream.into_split();
            let stream = tokio::io::join(authority::rewrite(reader), writer);
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    }

    fn answer(&self, method: &str, question: &Message) -> Message {
        let new = Message::default;
        let field = |number| question.text(&[number]);
        let volume = || format!("{}/{}", self.home, field(1));
        let bind = |from: String, to: String| {
            format!(
                "if [ -b {from} ]; then touch {to}; else mkdir -p {from} {to}; fi; mountpoint -q {to} || mount --bind {from} {to}"
            )
        };
        let script = match method {
            "GetInfo" => return new().with(1, "CSIPlugin").with(2, &self.name).with(4, "1.0.0"),
            "NodeGetInfo" => {
                let topology = new().with(1, new().with(1, format!("{}/zone", self.name)).with(2, "north"));
                return new().with(1, "own-id").with_number(2, *self.max_volumes.lock().unwrap()).with(3, topology);
            }
            "NodeGetCapabilities" => {
                return [1, 2, 3, 5]
                    .iter()
                    .fold(new(), |all, kind| all.with(1, new().with(1, new().with_number(1, *kind))));
            }
            "NodeGetVolumeStats" => {
                return new()
                    .with(1, new().with_number(1, 300).with_number(2, 1000).with_number(3, 700).with_number(4, 1));
            }
            "NodeStageVolume" => format!("[ -b {} ] || {{ {}; }}", volume(), bind(volume(), field(3))),
            "NodePublishVolume" => bind(volume(), field(4)),
            "NodeUnpublishVolume" | "NodeUnstageVolume" => format!("! mountpoint -q {0} || umount {0}", field(2)),
            _ => return new(),
        };
        sh(&script);
        new()
    }
}
