//! What the build script makes of a toolkit's version.

#[path = "../build/toolkit.rs"]
#[expect(dead_code, reason = "the rest runs a toolkit")]
mod toolkit;

#[test]
fn assemblers_from_12_8_until_13_2_update_2_make_no_blackwell_code() {
    for (version, miscompiles) in [
        ("12.6.85", false),
        ("12.8.61", true),
        ("13.0.88", true),
        ("13.2.78", true),
        ("13.2.86", false),
        ("13.3.33", false),
        ("13.10.1", false),
    ] {
        let printed =
            format!("Built on Monday\nCuda compilation tools, release x.y, V{version}\nBuild cuda\n");
        assert_eq!(
            toolkit::Version::parse(&printed).unwrap().miscompiles_blackwell(),
            miscompiles,
            "{version}"
        );
    }
}
