//! Which hosts a request may make the server fetch from.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

const NOT_PUBLIC: &str = "is not a public address, and --allowed-media-domains does not name it";

/// The hosts of `--allowed-media-domains`, which may be private. If there are none, all public hosts are allowed.
#[derive(Clone)]
pub struct Hosts(Arc<[String]>);

impl Hosts {
    pub fn new(named: &[String]) -> Self {
        Self(named.iter().map(|host| bare(host)).collect())
    }

    /// Checks the first URL, and each redirect. Names are checked further as they are resolved.
    pub fn check(&self, url: &Url) -> Result<()> {
        ensure!(["http", "https"].contains(&url.scheme()), "{}: is neither http: nor https:", url.scheme());
        let host = bare(url.host_str().unwrap_or_default());
        if self.0.is_empty() {
            ensure!(host.parse().map_or(true, is_public), "{host} {NOT_PUBLIC}");
        } else {
            ensure!(self.0.contains(&host), "--allowed-media-domains does not name {host}");
        }
        Ok(())
    }
}

/// The addresses that are checked are those that are connected to, so a name cannot change its answer in between.
impl Resolve for Hosts {
    fn resolve(&self, name: Name) -> Resolving {
        let is_named = self.0.contains(&bare(name.as_str()));
        Box::pin(async move {
            let mut found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            found.retain(|address| is_named || is_public(address.ip()));
            if found.is_empty() {
                return Err(format!("{} {NOT_PUBLIC}", name.as_str()).into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

fn bare(host: &str) -> String {
    host.trim().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

fn is_public(address: IpAddr) -> bool {
    let embedded =
        |high: u16, low: u16| is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into());
    match address {
        IpAddr::V4(v4) => {
            // Carriers' ranges, the IETF's own, those for benchmarks, and multicast and all above it.
            let special = matches!(
                v4.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18..20, ..]
            );
            !(special || v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_documentation())
        }
        IpAddr::V6(v6) => match v6.segments() {
            // Mapped, NAT64 and 6to4 addresses lead to the IPv4 one that they hold.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => embedded(high, low),
            [0x2001, 0..0x200 | 0xdb8, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(named: &[&str], url: &str) -> bool {
        Hosts::new(&Vec::from_iter(named.iter().map(|&host| host.into())))
            .check(&url.parse().unwrap())
            .is_ok()
    }

    #[test]
    fn only_public_addresses_pass_however_they_are_spelled() {
        let others = "127.0.0.1 127.9.9.9 0.0.0.0 0 2130706433 0x7f.1 017700000001 10.1.2.3 172.16.0.1 172.31.255.255 \
            192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192 198.19.0.1 224.0.0.1 255.255.255.255 [::] [::1] \
            [::ffff:127.0.0.1] [::127.0.0.1] [64:ff9b::a00:1] [2002:a9fe:a9fe::] [2001::1] [fe80::1] [fd00:ec2::254] [ff02::1]";
        for host in others.split(' ') {
            assert!(!allows(&[], &format!("http://user@{host}:80/a")), "{host}");
        }
        for host in
            ["8.8.8.8", "172.32.0.1", "100.128.0.1", "[2606:4700::1]", "[64:ff9b::808:808]", "example.com"]
        {
            assert!(allows(&[], &format!("https://{host}/a")), "{host}");
        }
        assert!(!allows(&[], "ftp://example.com/a") && !allows(&[], "file:///a"));
    }

    #[test]
    fn a_list_admits_its_hosts_and_no_other() {
        let named = ["Images.Example.com", "10.0.0.7", "::1"];
        for (host, allowed) in [
            ("images.example.com.:8080", true),
            ("10.0.0.7", true),
            ("[::1]", true),
            ("example.com", false),
            ("images.example.com.example.org", false),
            ("images.example.com@example.org", false),
        ] {
            assert_eq!(allows(&named, &format!("http://{host}/")), allowed, "{host}");
        }
    }
}
