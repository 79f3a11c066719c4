mod cluster;
mod config;
mod cri;
mod host;
mod pod;
mod resources;
mod volume;
