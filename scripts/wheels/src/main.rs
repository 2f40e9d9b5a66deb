//! `wheels FOLDER` downloads the wheels that `pins.txt` lists, and unpacks them into that folder as one CUDA toolkit.
//! `PIP_INDEX_URL` names a mirror of PyPI.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ring::digest;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const PINS: &str = include_str!("../pins.txt");
const INDEX: &str = "https://pypi.org/simple";
/// Each pair is a folder in a wheel, and the folder of the toolkit that it is unpacked into.
const PLACES: [(&str, &str); 3] =
    [("nvidia/cu13", ""), ("nvidia/nccl", ""), ("cutlass_library/source/include", "cutlass/include")];

fn main() -> Result<()> {
    let toolkit = PathBuf::from(std::env::args_os().nth(1).context("usage: wheels FOLDER")?);
    let index = std::env::var("PIP_INDEX_URL").unwrap_or(INDEX.into());
    let agent: Agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(60)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .build()
        .into();
    fs::create_dir_all(&toolkit)?;
    for pin in PINS.lines().filter(|line| !line.starts_with('#')) {
        let [project, version, processor, sha256] = pin.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("cannot read the pin `{pin}`")
        };
        if [std::env::consts::ARCH, "any"].contains(&processor) {
            eprintln!("Fetching {project} {version}");
            let page = format!("{}/{project}/", index.trim_end_matches('/'));
            download(&agent, &page, sha256, &toolkit)
                .and_then(|wheel| unpack(wheel, &toolkit))
                .with_context(|| format!("cannot fetch {project} {version}; try again, or set PIP_INDEX_URL"))?;
        }
    }
    Ok(())
}

/// Downloads the file with this hash from a project's index `page` into a temporary file in `folder`, and verifies it.
fn download(agent: &Agent, page: &str, sha256: &str, folder: &Path) -> Result<File> {
    let links = agent.get(page).call()?.body_mut().read_to_string()?;
    let link = links.split('"').find_map(|link| link.strip_suffix(sha256)?.strip_suffix("#sha256="));
    let url = url::Url::parse(page)?.join(link.context("the index has no file with the pinned hash")?)?;

    let mut body = agent.get(url.as_str()).call()?.into_body().into_reader();
    let mut file = tempfile::tempfile_in(folder)?;
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = body.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
    }
    let found: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    ensure!(found == sha256, "its SHA-256 is {found}, not the pinned {sha256}");
    Ok(file)
}

fn unpack(wheel: File, toolkit: &Path) -> Result<()> {
    let mut archive = zip::ZipArchive::new(wheel)?;
    for at in 0..archive.len() {
        let mut entry = archive.by_index(at)?;
        let Some(name) = entry.enclosed_name().filter(|_| entry.is_file()) else { continue };
        let place = |(from, to): &(&str, &str)| Some(toolkit.join(to).join(name.strip_prefix(from).ok()?));
        let Some(path) = PLACES.iter().find_map(place) else { continue };
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        io::copy(&mut entry, &mut File::create(&path)?)?;
        fs::set_permissions(&path, Permissions::from_mode(entry.unix_mode().unwrap_or(0o644)))?;
    }
    Ok(())
}
