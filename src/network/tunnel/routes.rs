//! Routes into the tunnel. They lie in a table of their own, chosen by rules, and no route that was
//! there before is changed. So deleting the interface and the rules restores everything.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Context;
use futures_util::TryStreamExt;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::route::{RouteHeader, RouteProtocol};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};

use super::config::Config;

/// Marks the tunnel's own, encrypted packets.
pub const MARK: u32 = 0x736b;
const TABLE: u32 = 0x736b;
const MAIN: u32 = RouteHeader::RT_TABLE_MAIN as u32;
/// Tells our rules from anyone else's.
const OURS: RuleAttribute = RuleAttribute::Protocol(RouteProtocol::Other(0x73));
/// Just ahead of the main table's rule.
const FIRST_PRIORITY: u32 = 32_000;

pub struct Routes(Handle);

fn is_errno(error: &rtnetlink::Error, errnos: &[i32]) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(message) if errnos.contains(&-message.code))
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    }
}

/// A rule that sends to `table`, or with none, refuses.
fn rule(
    family: AddressFamily,
    step: u32,
    table: Option<u32>,
    condition: Option<RuleAttribute>,
) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = family;
    rule.header.action = if table.is_some() {
        RuleAction::ToTable
    } else {
        RuleAction::Unreachable
    };
    if let Some(RuleAttribute::Source(address)) = condition {
        rule.header.src_len = if address.is_ipv4() { 32 } else { 128 };
    }
    rule.attributes = [OURS, RuleAttribute::Priority(FIRST_PRIORITY + step)].into();
    rule.attributes
        .extend(table.map(RuleAttribute::Table).into_iter().chain(condition));
    rule
}

impl Routes {
    pub fn connect() -> anyhow::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    pub async fn index_of(&self, name: &str) -> Option<u32> {
        let link = self
            .0
            .link()
            .dump()
            .match_name(name.to_owned())
            .execute()
            .try_next()
            .await;
        link.ok().flatten().map(|link| link.header.index)
    }

    /// Whatever is there already is kept.
    pub async fn add(&self, config: &Config) -> anyhow::Result<()> {
        let (local, family) = (config.local_ip, family_of(config.local_ip.ip()));
        let index = self
            .index_of(&config.interface_name)
            .await
            .context("the interface has gone")?;
        self.0
            .address()
            .replace_ip(index, local.ip(), local.prefix())
            .execute()
            .await
            .context("cannot set local_ip")?;
        let up = LinkUnspec::new_with_ifindex(index)
            .mtu(config.mtu.into())
            .up()
            .build();
        self.0
            .link()
            .set(up)
            .execute()
            .await
            .context("cannot bring the interface up")?;
        let everything = if local.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let allowed = config
            .allowed_ips
            .iter()
            .filter(|network| network.is_ipv4() == local.is_ipv4());
        for (network, prefix) in allowed
            .map(|it| (it.network(), it.prefix()))
            .chain([(everything, 0)])
        {
            let route = RouteMessageBuilder::<IpAddr>::new_static()
                .destination_prefix(network, prefix)
                .output_interface(index)
                .table_id(TABLE);
            self.0
                .route()
                .replace(route.build())
                .execute()
                .await
                .context("cannot add a route")?;
        }

        let but_the_default = || Some(RuleAttribute::SuppressPrefixLen(0));
        let mut rules = vec![
            rule(family, 2, Some(TABLE), but_the_default()),
            rule(
                family,
                4,
                Some(TABLE),
                (!config.route_all).then_some(RuleAttribute::Source(local.ip())),
            ),
        ];
        // Replies to connections that came in by another interface go back the same way.
        for address in self.addresses_besides(index).await? {
            rules.push(rule(
                family_of(address),
                1,
                Some(MAIN),
                Some(RuleAttribute::Source(address)),
            ));
        }
        for each in [AddressFamily::Inet, AddressFamily::Inet6] {
            rules.push(rule(each, 0, Some(MAIN), Some(RuleAttribute::FwMark(MARK))));
            rules.push(rule(each, 3, Some(MAIN), but_the_default()));
            // What the tunnel cannot carry must not go around it.
            rules.extend((config.route_all && each != family).then(|| rule(each, 4, None, None)));
        }
        // In order, so that the ways around the tunnel exist before the way into it.
        rules.sort_by_key(|rule| {
            rule.attributes.iter().find_map(|it| {
                if let RuleAttribute::Priority(priority) = it {
                    Some(*priority)
                } else {
                    None
                }
            })
        });
        for rule in rules {
            match self.0.rule().add(rule).execute().await {
                Err(error) if is_errno(&error, &[libc::EEXIST, libc::EAFNOSUPPORT]) => {}
                added => added.context("cannot add a routing rule")?,
            }
        }
        Ok(())
    }

    async fn addresses_besides(&self, index: u32) -> anyhow::Result<Vec<IpAddr>> {
        let messages: Vec<_> = self.0.address().dump().execute().try_collect().await?;
        let others = messages
            .into_iter()
            .filter(|message| message.header.index != index);
        // On a point-to-point link, the first of these is ours and the second the peer's.
        let own = others.filter_map(|message| {
            let local = message.attributes.iter().find_map(|it| {
                if let AddressAttribute::Local(address) = it {
                    Some(*address)
                } else {
                    None
                }
            });
            local.or_else(|| {
                message.attributes.iter().find_map(|it| {
                    if let AddressAttribute::Address(address) = it {
                        Some(*address)
                    } else {
                        None
                    }
                })
            })
        });
        Ok(own.collect())
    }

    pub async fn remove(&self, config: &Config) -> anyhow::Result<()> {
        if let Some(index) = self.index_of(&config.interface_name).await {
            self.0
                .link()
                .del_ifindex(index)
                .execute()
                .await
                .context("cannot delete the interface")?;
        }
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut any_of_ours = RuleMessage::default();
            (any_of_ours.header.family, any_of_ours.attributes) = (family, vec![OURS]);
            loop {
                match self.0.rule().del(any_of_ours.clone()).execute().await {
                    Err(error)
                        if is_errno(&error, &[libc::ENOENT, libc::EAFNOSUPPORT, libc::EPERM]) =>
                    {
                        break;
                    }
                    deleted => deleted.context("cannot delete a routing rule")?,
                }
            }
        }
        Ok(())
    }
}
