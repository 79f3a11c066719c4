//! Property tests of the nftables codec. The kernel lists objects in the form in which they are created, so the readers
//! can be given what a transaction wrote.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use super::protocol::{Object, Verb, message_type};
use super::table::parse_elements;
use super::*;
use crate::netlink::fuzz;
use crate::netlink::message::Attribute;
use crate::network::ip_family::IpFamily;

fn verdict() -> impl Strategy<Value = Verdict> {
    let chain = || (1..=255usize).prop_map(|length| "c".repeat(length));
    prop_oneof![
        Just(Verdict::Drop),
        Just(Verdict::Return),
        chain().prop_map(Verdict::Jump),
        chain().prop_map(Verdict::Goto)
    ]
}

fn statement() -> impl Strategy<Value = Statement> {
    prop_oneof![
        Just(Statement::Masquerade),
        any::<u32>().prop_map(Statement::SetMark),
        verdict().prop_map(Statement::Immediate),
        (1..40usize).prop_map(|count| Statement::GotoRandom(vec!["target".into(); count])),
        fuzz::addresses().prop_map(|(_, [address, _])| Statement::Dnat(address)),
        fuzz::addresses().prop_map(|(_, targets)| Statement::DnatRandom(targets.into())),
        fuzz::addresses().prop_map(|(_, [address, _])| Statement::InCidr(Field::Source, address.ip().into())),
    ]
}

proptest! {
    #![proptest_config(fuzz::config())]

    #[test]
    fn fuzz_set_keys_round_trip((family, [address, _]) in fuzz::addresses(), protocol: u8, damage in fuzz::damage()) {
        let service = Some((protocol, address.port()));
        let key = set_key(Some(address.ip()), service);
        prop_assert_eq!(parse_service_key(family, &key), Some((protocol, address)));
        let node_port = (family.unspecified(), address.port()).into();
        prop_assert_eq!(parse_service_key(family, &set_key(None, service)), Some((protocol, node_port)));
        let damaged = damage.apply(&key);
        prop_assert_eq!(parse_service_key(family, &damaged).is_some(), damaged.len() >= 8);
    }

    #[test]
    fn fuzz_elements_round_trip_across_messages(count in 0..300u32, verdict in prop::option::of(verdict()), damage in fuzz::damage()) {
        let written: Elements = (0..count).map(|number| (number.to_be_bytes().repeat(6), verdict.clone())).collect();
        let mut transaction = Transaction::new(IpFamily::V6, "table");
        transaction.add_elements("set", &Vec::from_iter(written.iter().map(|(key, verdict)| (&key[..], verdict.as_ref()))));
        let request = transaction.finish();
        let messages = fuzz::messages(&request);
        prop_assert_eq!(messages.iter().flat_map(|(_, message)| parse_elements(*message)).collect::<Elements>(), written);

        let damaged = damage.apply(messages[1].1.0);
        prop_assert!(parse_elements(Attribute(&damaged)).map(|(key, _)| key.len()).sum::<usize>() <= damaged.len());
    }

    #[test]
    fn fuzz_a_snapshot_holds_what_the_transaction_wrote(
        chains in btree_map("[a-z]{1,9}", vec(vec(statement(), 0..3), 0..3), 0..3),
        (number, priority, is_nat) in any::<(u32, i32, bool)>(),
        damage in fuzz::damage(),
    ) {
        let hook = Hook { number, priority, is_nat };
        let mut transaction = Transaction::new(IpFamily::V4, "table");
        transaction.add_set("named", SetKind::Recent(60));
        for (name, rules) in &chains {
            transaction.add_chain(name, Some(hook));
            rules.iter().for_each(|rule| transaction.add_rule(name, rule));
        }

        let mut snapshot = Snapshot::default();
        let mut damaged = Snapshot::default();
        for (found_type, message) in fuzz::messages(&transaction.finish()) {
            let add = match found_type {
                found if found == message_type(Verb::New, Object::Chain) => Snapshot::add_chain,
                found if found == message_type(Verb::New, Object::Rule) => Snapshot::add_rule,
                found if found == message_type(Verb::New, Object::Set) => Snapshot::add_set,
                _ => continue,
            };
            add(&mut snapshot, message);
            add(&mut damaged, Attribute(&damage.apply(message.0)));
        }
        let digests = chains.iter().map(|(name, rules)| (name.clone(), rules.iter().map(digest).collect())).collect();
        prop_assert_eq!(snapshot.chains, digests);
        prop_assert_eq!(snapshot.hooks, chains.into_keys().map(|name| (name, hook)).collect());
        prop_assert_eq!(Vec::from_iter(snapshot.sets), ["named"]);
        prop_assert!(damaged.hooks.keys().all(|name| damaged.chains.contains_key(name)));
    }
}
