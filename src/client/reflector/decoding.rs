//! Reads list pages and watch events, in JSON or in protobuf.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::client::offline::Lines;
use crate::client::protobuf::{self, ListDecoder, ListMeta, PartialObject};
use crate::client::response::{JSON, decode};
use crate::client::status::Status;
use crate::client::{ApiClient, Error};

/// How a reflector asks for its objects.
pub enum Encoding<T> {
    Json,
    Protobuf { kind: &'static str, read: fn(&[u8]) -> Result<T, Error> },
}

/// What one event of a watch says.
pub enum Event<T> {
    Changed { object: T, exists: bool, resource_version: String },
    Bookmark { resource_version: String },
    Failed(Status),
}

/// A list or an object in JSON, of which only the resource version is read.
#[derive(Deserialize)]
pub struct Versioned {
    pub(super) metadata: ListMeta,
}

impl<T: DeserializeOwned + Send> Encoding<T> {
    pub fn media_type(&self) -> &'static str {
        match self {
            Self::Json => JSON,
            Self::Protobuf { .. } => protobuf::MEDIA_TYPE,
        }
    }

    /// The page's objects are also added to `lines`, if those are given.
    pub(super) async fn read_page(
        &self,
        api: &ApiClient,
        path: &str,
        mut lines: Option<&mut Lines>,
    ) -> Result<(Vec<T>, ListMeta), Error> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Option<Vec<T>>,
        }

        if let Self::Protobuf { kind, read } = self {
            let mut list = ListDecoder::default();
            let mut objects = Vec::new();
            let mut on_item = |item: &[u8]| {
                if let Some(lines) = &mut lines {
                    lines.push(&protobuf::to_json(kind, item)?, true);
                }
                read(item).map(|object| objects.push(object))
            };
            let mut on_bytes = |bytes: &[u8]| list.push(bytes, &mut on_item);
            api.list_protobuf(path, &mut on_bytes).await?;
            return Ok((objects, list.finish()?));
        }
        let json = api.list_json(path).await?;
        if let Some(lines) = lines {
            decode::<Page<&RawValue>>(&json)?.items.iter().flatten().for_each(|object| lines.push(object, true));
        }
        let page: Page<T> = decode(&json)?;
        Ok((page.items.unwrap_or_default(), page.metadata))
    }

    /// A change is also added to `lines`, if those are given.
    pub(super) fn read_event(&self, frame: &[u8], lines: Option<&mut Lines>) -> Result<Event<T>, Error> {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }

        if let Self::Protobuf { kind, read } = self {
            let event: protobuf::WatchEvent = protobuf::decode(frame)?;
            let object = protobuf::unwrap(&event.object.raw)?;
            let version = || Ok(protobuf::decode::<PartialObject>(&object)?.metadata.resource_version);
            return Event::new(&event.r#type, &event.object.raw, version, |exists| {
                if let Some(lines) = lines {
                    lines.push(&protobuf::to_json(kind, &object)?, exists);
                }
                read(&object)
            });
        }
        let event: WatchEvent = decode(frame)?;
        let object = event.object.get().as_bytes();
        let version = || Ok(decode::<Versioned>(object)?.metadata.resource_version);
        Event::new(event.r#type, object, version, |exists| {
            lines.into_iter().for_each(|lines| lines.push(event.object, exists));
            decode(object)
        })
    }
}

impl<T> Event<T> {
    /// `read` is told whether the object still exists.
    fn new(
        event_type: &str,
        body: &[u8],
        version: impl FnOnce() -> Result<String, Error>,
        read: impl FnOnce(bool) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let exists = event_type != "DELETED";
        Ok(match event_type {
            "ERROR" => Self::Failed(Status::read(body)),
            "ADDED" | "MODIFIED" | "DELETED" => {
                Self::Changed { object: read(exists)?, exists, resource_version: version()? }
            }
            _ => Self::Bookmark { resource_version: version()? },
        })
    }
}
