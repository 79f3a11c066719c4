//! The `Status` object in which the API server describes a failure.

use http::StatusCode;
use prost::Message;
use serde::Deserialize;

use super::error::Error;
use super::protobuf;

#[derive(Message, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(message, optional, tag = "5")]
    details: Option<Details>,
    #[prost(int32, tag = "6")]
    code: i32,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    #[prost(uint32, tag = "5")]
    retry_after_seconds: u32,
}

impl Status {
    /// The body is in the encoding that was asked for, or in JSON if the request has not got that far. Anything else,
    /// such as a load balancer's page, reads as a status that says nothing.
    pub fn read(body: &[u8]) -> Self {
        let in_protobuf = protobuf::unwrap(body).and_then(|status| protobuf::decode(&status));
        in_protobuf.or_else(|_| serde_json::from_slice(body)).unwrap_or_default()
    }

    pub fn retry_after_seconds(&self) -> Option<u32> {
        Some(self.details.as_ref()?.retry_after_seconds).filter(|seconds| *seconds > 0)
    }

    /// `fallback` is the code of a status that has none.
    pub fn into_error(self, fallback: StatusCode) -> Error {
        let code = self.code.try_into().ok().and_then(|code| StatusCode::from_u16(code).ok());
        let message =
            if self.message.is_empty() { format!("the API server answered {fallback}") } else { self.message };
        Error::Refused { code: code.unwrap_or(fallback), message }
    }
}
