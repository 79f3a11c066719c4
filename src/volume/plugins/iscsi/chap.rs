//! CHAP credentials, on their way from a Secret to open-iscsi's records.
//!
//! `iscsiadm` takes settings only as arguments, which every process on the node can read. So it is given a random
//! placeholder for the user's name, and keelet appends the true settings to the file in which that turns up.
//! A record is read line by line, and the last value of a setting wins.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Write;
use std::path::{Path, PathBuf};

use keelet_host::mounts::namespace::on_host;
use keelet_host::process::tool::Tool;
use keelet_host::{IoContext, files};
use keelet_model::IscsiVolumeSource;
use walkdir::WalkDir;

use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;

/// Where builds of open-iscsi keep their records.
const DATABASES: [&str; 4] = ["/etc/iscsi", "/var/lib/iscsi", "/usr/local/etc/iscsi", "/usr/local/var/lib/iscsi"];
/// open-iscsi reads a value into 256 bytes, and does not check that it fits.
const MAX_LENGTH: usize = 255;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("CHAP needs one line of at most {MAX_LENGTH} bytes as {0} in the volume's Secret")]
struct BadEntry(String);

/// A volume's credentials for discovery and for the session. Each is `None` if the volume does not use CHAP there.
pub struct Chap {
    pub discovery: Option<Credentials>,
    pub session: Option<Credentials>,
}

impl Chap {
    pub async fn read(
        context: &VolumeContext,
        source: &IscsiVolumeSource,
        request: &MountRequest,
    ) -> Result<Self, Error> {
        let is_needed = source.chap_auth_discovery || source.chap_auth_session;
        let secret = context.host.secret(source.secret_ref.as_ref().filter(|_| is_needed), request).await?;
        let read = |is_on: bool, prefix| {
            let credentials = is_on.then(|| Credentials::new(prefix, &secret.data));
            credentials.transpose().map_err(|error| Error::Plugin(Box::new(error)))
        };
        Ok(Self {
            discovery: read(source.chap_auth_discovery, "discovery.sendtargets.auth")?,
            session: read(source.chap_auth_session, "node.session.auth")?,
        })
    }
}

/// The CHAP settings for one record. The type has no `Debug`, so that they cannot reach a log.
pub struct Credentials {
    prefix: &'static str,
    /// The settings as lines of a record. open-iscsi works out a password's length when it reads the line.
    lines: Vec<u8>,
}

impl Credentials {
    fn new(prefix: &'static str, secret: &BTreeMap<String, Vec<u8>>) -> Result<Self, BadEntry> {
        let mut lines = Vec::new();
        for key in ["username", "password", "username_in", "password_in"] {
            let name = format!("{prefix}.{key}");
            let saved = secret.get(&name).map_or(&[][..], Vec::as_slice);
            // open-iscsi would drop the spaces at either end, too.
            let value = saved.strip_prefix("\u{feff}".as_bytes()).unwrap_or(saved).trim_ascii();
            if value.is_empty() && key.ends_with("_in") {
                continue;
            }
            if value.is_empty() || value.len() > MAX_LENGTH || value.iter().any(u8::is_ascii_control) {
                return Err(BadEntry(name));
            }
            lines.extend([name.as_bytes(), b" = ", value, b"\n"].concat());
        }
        Ok(Self { prefix, lines })
    }

    /// `record` is an `iscsiadm` that has selected the record. Its file lies below `subdir` of the database.
    pub async fn store(&self, record: Tool, subdir: &'static str) -> io::Result<()> {
        let placeholder = format!("keelet-{:032x}", fastrand::u128(..));
        let method = [format!("--name={}.authmethod", self.prefix), "--value=CHAP".into()];
        let user = [format!("--name={}.username", self.prefix), format!("--value={placeholder}")];
        record.arg("--op=update").args(method).args(user).run().await?;
        let lines = self.lines.clone();
        on_host(move || {
            let found = DATABASES.iter().find_map(|root| file_with(&Path::new(root).join(subdir), &placeholder));
            let path = found.ok_or_else(|| {
                let places = DATABASES.join(", ");
                io::Error::other(format!(
                    "iscsiadm keeps its records in none of {places}; link one of them to its place"
                ))
            })?;
            files::set_mode(&path, 0o600)?;
            // The lines are appended in one write, so that an iscsiadm that is reading all records never sees a part of
            // this one.
            File::options().append(true).open(&path).and_then(|mut file| file.write_all(&lines)).on("write", &path)
        })
        .await
    }
}

/// Finds the file that contains `text`. Other records come and go meanwhile, so those that cannot be read are skipped.
fn file_with(dir: &Path, text: &str) -> Option<PathBuf> {
    let files = WalkDir::new(dir).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let has_text =
        |path: &PathBuf| std::fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text));
    files.map(walkdir::DirEntry::into_path).find(has_text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(password: &[u8]) -> Result<Vec<u8>, BadEntry> {
        let secret = BTreeMap::from([("a.username".into(), b"me".into()), ("a.password".into(), password.into())]);
        Credentials::new("a", &secret).map(|credentials| credentials.lines)
    }

    #[test]
    fn a_password_stays_one_value() {
        for saved in [&b"#a = '$b' \\\xff"[..], b"\xef\xbb\xbf#a = '$b' \\\xff\r\n", b" #a = '$b' \\\xff \n"] {
            assert_eq!(lines(saved).unwrap(), b"a.username = me\na.password = #a = '$b' \\\xff\n");
        }
        assert!(lines(&[b'x'; 255]).is_ok());
        for refused in [&b""[..], b"\n", b"x\nnode.startup = automatic", b"x\0y", &[b'x'; 256]] {
            assert_eq!(lines(refused), Err(BadEntry("a.password".into())));
        }
    }
}
