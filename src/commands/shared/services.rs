//! The warning for jobs that are queued from a systemd service. Detaching does not leave the service's cgroup.

use crate::sys::systemd;
use crate::text;

/// Warns if systemd will kill `jobs` with the service that we are in. `command` is how they were queued.
pub fn warn_if_jobs_end_with_it(jobs: &str, command: &str) {
    if let Some(service) = systemd::service_that_ends_its_processes() {
        text::say(&format!(
            "{jobs} will be killed when the service {service} ends\n\
             Have the service wait with `gpulock wait`, or use `gpulock run` there. Or leave the service:\n\
             systemd-run --user --scope gpulock {command}\n{}",
            systemd::LINGER_ADVICE
        ));
    }
}
