//! Classifies the hub's errors, and turns them into messages that say what to do.

use anyhow::{Error, anyhow};
use hf_hub::{HFError, RepoType};

use super::environment::{DOWNLOAD_TIMEOUT, METADATA_TIMEOUT};
use super::{MAIN, Repository};

pub fn timed_out() -> HFError {
    std::io::Error::from(std::io::ErrorKind::TimedOut).into()
}

pub fn is_timeout(error: &HFError) -> bool {
    matches!(error, HFError::Request { source, .. } if source.is_timeout())
        || matches!(error, HFError::Io(error) if error.kind() == std::io::ErrorKind::TimedOut)
}

/// Returns whether the error means that the hub is unavailable, rather than that it rejected the request.
pub fn is_unreachable(error: &HFError) -> bool {
    matches!(error, HFError::Request { .. } | HFError::RateLimited { .. })
        || matches!(error, HFError::Http { context } if !is_denied_or_missing(context.status.as_u16()))
        || is_timeout(error)
}

/// hf-hub has error variants for these statuses in a download, but not in a listing.
fn is_denied_or_missing(status: u16) -> bool {
    [401, 403, 404].contains(&status)
}

/// Describes an error with its URLs removed, because a URL may be signed or contain a password.
pub fn cause(error: &HFError) -> String {
    if is_timeout(error) {
        return format!("it did not answer within {METADATA_TIMEOUT} or {DOWNLOAD_TIMEOUT}");
    }
    let text = error.to_string();
    text.split(' ').map(|word| if word.contains("://") { "the hub" } else { word }).collect::<Vec<_>>().join(" ")
}

impl<T: RepoType> Repository<T> {
    pub(super) fn not_cached(&self, file: &str) -> Error {
        let Self { noun, setting, .. } = self;
        let name = self.title();
        anyhow!(
            "the {noun} {name} is not a local path, its {file} is not in the Hugging Face cache, and {}.\nRun once \
             with a network connection to download it, or name a local copy with {setting}.",
            self.offline.as_deref().unwrap_or("it cannot be downloaded"),
        )
    }

    pub(super) fn explain(&self, file: &str, error: HFError) -> Error {
        let noun = self.noun;
        let name = self.title();
        let unknown = format!("{name} is not a local path, and the hub does not know such a {noun}: it was not found");
        match error {
            _ if self.offline.is_some() => self.not_cached(file),
            HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } if self.revision != MAIN => {
                anyhow!("{unknown}, or has no such revision, or no {file} in it; check the spelling")
            }
            HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } | HFError::RevisionNotFound { .. } => {
                anyhow!("{unknown}, or has no {file}; check the spelling")
            }
            HFError::AuthRequired { context } | HFError::Forbidden { context } | HFError::Http { context }
                if is_denied_or_missing(context.status.as_u16()) =>
            {
                match context.error_code.as_deref() {
                    Some("GatedRepo") => anyhow!(
                        "the {noun} {name} is gated; accept its terms on its hub page, and set HF_TOKEN to a token of \
                         that account"
                    ),
                    Some("RevisionNotFound") => anyhow!("{unknown}; check the revision, after the @"),
                    // The hub gives the same answer for a private repository.
                    Some("RepoNotFound") => anyhow!("{unknown}; check the spelling, or set HF_TOKEN if it is private"),
                    _ if context.status == 404 => anyhow!("{unknown}; check the spelling"),
                    _ => anyhow!(
                        "{name} is not a local path, and the hub refused it ({}) without saying whether it is gated or \
                     unknown; check the spelling, and HF_TOKEN",
                        context.status
                    ),
                }
            }
            error => anyhow!(
                "cannot download {file} of {name}: {}; check the network and run the command again",
                cause(&error)
            ),
        }
    }
}
