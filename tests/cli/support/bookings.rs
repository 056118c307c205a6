//! Bookings and drains.

use std::path::PathBuf;

use super::*;

impl Host {
    /// For a test that needs no second user. It has the history folder that a booking needs.
    pub fn with_history(gpus: usize) -> Host {
        let host = Host::new(gpus);
        std::fs::create_dir(host.path("history")).unwrap();
        host
    }

    pub fn book(&self, args: &str) -> Call {
        self.gpulock("book").words(args)
    }

    /// Returns the drain's id.
    #[track_caller]
    pub fn drain(&self, args: &str) -> String {
        self.gpulock("drain").words(args).ok()
    }

    #[track_caller]
    pub fn bookings(&self) -> Value {
        self.status()["bookings"].take()
    }

    pub fn booking_file(&self, id: &str) -> PathBuf {
        self.path(&format!("history/booking-v1.{id}.json"))
    }

    pub fn booking_files(&self) -> Vec<String> {
        names_in(self.path("history")).into_iter().filter(|name| name.starts_with("booking-")).collect()
    }

    /// Writes a user's booking of GPU 0 by hand, from one hour ahead until two. Returns its id.
    pub fn write_booking(&self, user: u32, number: u64, change: impl FnOnce(&mut Value)) -> String {
        let id = format!("{number:012x}");
        let mut booking = json!({
            "v": 1, "id": id, "drain": false, "host": "other", "gpus": [self.uuid(0)], "whole_host": false,
            "from": in_minutes(60), "until": in_minutes(120), "note": null,
        });
        change(&mut booking);
        // Files' times, which decide between two bookings, go by ticks.
        clock_ticks();
        let path = self.write(&format!("history/booking-v1.{id}.json"), booking.to_string());
        std::os::unix::fs::chown(path, Some(user), None).unwrap();
        id
    }
}

pub fn in_minutes(minutes: i64) -> Value {
    json!(jiff::Timestamp::now() + jiff::SignedDuration::from_mins(minutes))
}
