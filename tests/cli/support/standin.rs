//! Builds the libraries in tests/standin, once for each version of their source.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

pub const DRIVER: &str = include_str!("../../standin/driver.c");
pub const KERNEL: &str = include_str!("../../standin/kernel.c");

pub fn build(source: &str, switch: &str) -> PathBuf {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _alone = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);

    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let library = cache.join(format!("standin-{switch}-{:x}.so", hasher.finish()));
    if !library.exists() {
        // Made aside and renamed, because another test run may share the cache.
        std::fs::create_dir_all(cache).unwrap();
        let scratch = tempfile::tempdir_in(cache).unwrap();
        std::fs::write(scratch.path().join("standin.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-D{switch}"), "-o", "standin.so", "standin.c", "-ldl"]);
        assert!(cc.current_dir(&scratch).status().expect("the tests need cc").success());
        std::fs::rename(scratch.path().join("standin.so"), &library).unwrap();
    }
    library
}
