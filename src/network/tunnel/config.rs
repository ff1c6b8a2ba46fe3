//! A tunnel's settings, as the platform encodes them. No error here quotes a value: a key may have
//! been put in any field.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnetwork::IpNetwork;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Serialize, Deserialize)]
pub struct Key(pub [u8; 32]);

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub local_ip: IpNetwork,
    pub peer_endpoint: String,
    pub peer_public_key: Key,
    pub private_key: Key,
    pub mtu: u16,
    pub listen_port: u16,
    pub interface_name: String,
    pub allowed_ips: Vec<IpNetwork>,
    pub persistent_keepalive: u16,
    pub route_all: bool,
}

/// `base64` breaks its output into lines, and a file adds its own ending.
fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD
        .decode(text.split_ascii_whitespace().collect::<String>())
        .ok()
}

struct Fields(Map<String, Value>);

impl Fields {
    /// `check` refines the field's value, or refuses it.
    fn optional<T: DeserializeOwned, U>(
        &self,
        name: &str,
        expected: &str,
        check: impl Fn(T) -> Option<U>,
    ) -> Result<Option<U>, String> {
        let given = self
            .0
            .get(name)
            .filter(|value| !value.is_null() && **value != "");
        given
            .map(|value| {
                T::deserialize(value)
                    .ok()
                    .and_then(check)
                    .ok_or_else(|| format!("{name} must be {expected}"))
            })
            .transpose()
    }

    fn required<U>(
        &self,
        name: &str,
        expected: &str,
        check: impl Fn(String) -> Option<U>,
    ) -> Result<U, String> {
        self.optional(name, expected, check)?
            .ok_or_else(|| format!("{name} is required"))
    }

    fn key(&self, name: &str) -> Result<Key, String> {
        self.required(name, "32 bytes in base64", |text| {
            decode(&text)?.try_into().ok().map(Key)
        })
    }
}

impl Config {
    pub fn decode(encoded: &str) -> Result<Self, String> {
        let json = decode(encoded).ok_or("it is not base64")?;
        let json = json.trim_prefix("\u{feff}".as_bytes());
        let fields =
            Fields(serde_json::from_slice(json).map_err(|_| "it does not hold a JSON object")?);
        let network = |text: String| text.contains('/').then(|| text.parse::<IpNetwork>().ok())?;
        let networks =
            |texts: Vec<String>| texts.into_iter().map(network).collect::<Option<Vec<_>>>();
        let has_port = |text: &String| {
            text.rsplit_once(':').is_some_and(|(host, port)| {
                !host.is_empty() && port.parse().is_ok_and(|port: u16| port > 0)
            })
        };
        let is_name = |name: &String| {
            name.len() < 16
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
        };
        let everything = IpNetwork::new(Ipv4Addr::UNSPECIFIED.into(), 0).expect("a valid prefix");
        // The platform writes 0 for a number that it leaves to the default.
        let or_default =
            |number: Option<u16>, default| number.filter(|&number| number > 0).unwrap_or(default);
        Ok(Self {
            local_ip: fields.required(
                "local_ip",
                "an address with a prefix length, such as 10.0.0.2/32",
                network,
            )?,
            peer_endpoint: fields.required("peer_endpoint", "HOST:PORT", |text| {
                Some(text).filter(has_port)
            })?,
            peer_public_key: fields.key("peer_public_key")?,
            private_key: fields.key("private_key")?,
            mtu: or_default(
                fields.optional("mtu", "from 68 to 65535", |mtu: u16| {
                    (mtu == 0 || mtu >= 68).then_some(mtu)
                })?,
                1420,
            ),
            listen_port: or_default(fields.optional("listen_port", "a port", Some)?, 51820),
            interface_name: fields
                .optional(
                    "interface_name",
                    "up to 15 letters, digits, _, - or .",
                    |name| Some(name).filter(is_name),
                )?
                .unwrap_or_else(|| "wg0".into()),
            allowed_ips: fields
                .optional(
                    "allowed_ips",
                    "a list of networks, such as 10.0.0.0/8",
                    networks,
                )?
                .filter(|networks| !networks.is_empty())
                .unwrap_or_else(|| vec![everything]),
            persistent_keepalive: fields
                .optional("persistent_keepalive", "from 0 to 65535 seconds", Some)?
                .unwrap_or(25),
            route_all: fields
                .optional("route_all", "true or false", Some)?
                .unwrap_or(false),
        })
    }
}
