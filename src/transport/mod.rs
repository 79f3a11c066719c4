//! HTTP, gRPC and TLS, for clients and servers. They accept from their peers what Go's libraries accept.

pub mod grpc_client;
pub mod grpc_server;
pub mod http_client;
pub mod http_server;
pub mod tls;
pub mod traces;
