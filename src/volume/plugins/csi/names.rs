//! The names of CSI drivers, inline volumes and VolumeAttachments.

use keelet_model::CsiVolumeSource;
use keelet_model::names::is_dns_subdomain;

use super::error::CsiError;
use crate::volume::error::Error;
use crate::volume::spec::sha256_hex;

pub fn check_driver_name(driver: &str) -> Result<(), Error> {
    match is_dns_subdomain(&driver.to_lowercase()) {
        true => Ok(()),
        false => Err(CsiError::InvalidDriverName(driver.into()).into()),
    }
}

/// Returns the handle that a driver is given for an inline volume.
pub fn inline_handle(pod_uid: &str, volume: &str) -> String {
    format!("csi-{}", sha256_hex(&format!("{pod_uid}{volume}")))
}

/// Returns the name of the volume's VolumeAttachment.
pub fn attachment_name(source: &CsiVolumeSource, node: &str) -> String {
    format!("csi-{}", sha256_hex(&format!("{}{}{node}", source.volume_handle, source.driver)))
}
