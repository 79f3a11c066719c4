//! Passes a request for a stream on to the runtime's streaming server, and then its bytes.

use std::fmt::Display;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, Method, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tracing::debug;

use crate::server::error::HttpError;
use crate::supervisor;
use crate::transport::http_client::Client;

/// Sends `request` to `url`, and after an upgrade copies bytes in both directions.
pub async fn serve(url: &str, mut request: Request) -> Result<Response, HttpError> {
    let mut headers = request.headers().clone();
    for header in [HOST, AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING] {
        headers.remove(header);
    }
    let mut response = send(request.method().clone(), url, headers).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let upgrades = futures::future::try_join(hyper::upgrade::on(&mut request), hyper::upgrade::on(&mut response));
        supervisor::spawn_isolated("stream", async move {
            let Ok((client, runtime)) = upgrades.await else { return };
            let outcome = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(runtime)).await;
            debug!(?outcome, "a stream ended");
        });
    }
    Ok(response.map(Body::new))
}

pub async fn send(method: Method, url: &str, headers: HeaderMap) -> Result<http::Response<Incoming>, HttpError> {
    let url = url.parse::<http::Uri>().map_err(bad_gateway)?;
    Client::local().send(method, url, headers).await.map_err(bad_gateway)
}

pub fn bad_gateway(cause: impl Display) -> HttpError {
    HttpError::new(StatusCode::BAD_GATEWAY, format!("cannot reach the runtime's stream: {cause}"))
}
