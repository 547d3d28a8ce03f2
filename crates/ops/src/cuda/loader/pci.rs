//! Finds a card that no driver shows.

use std::fs;
use std::path::Path;

pub const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
/// Display controllers, as opposed to NVIDIA's bridges and audio devices.
const DISPLAY: &str = "0x03";

pub fn has_card(devices: &Path) -> bool {
    fs::read_dir(devices).into_iter().flatten().flatten().any(|device| {
        [("vendor", NVIDIA), ("class", DISPLAY)].into_iter().all(|(file, value)| {
            fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(value))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_display_controller_of_nvidia_s_is_a_card() {
        let devices = tempfile::tempdir().unwrap();
        for (vendor, class, found) in
            [("0x1a03", "0x030000", false), ("0x10de", "0x060400", false), ("0x10de", "0x030200", true)]
        {
            let device = devices.path().join(class);
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            assert_eq!(has_card(devices.path()), found, "{vendor} {class}");
        }
    }
}
