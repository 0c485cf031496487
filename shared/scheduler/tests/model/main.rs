//! The scheduler on a model of the device, which checks that every cell read holds what it should.
#![allow(clippy::unwrap_used)]

mod device;
mod storage;
mod world;

use std::collections::HashMap;

use rand::Rng;
use rand::seq::IteratorRandom;
use sublet_domain::Bytes;
use sublet_scheduler::{Caching, Config, Layout, Request, Work};

use crate::world::{Part, Prompt, World, configs};

/// A new conversation, or a follow-up, an edit or a fork of an earlier one.
fn random_request(world: &mut World) -> (Prompt, Request) {
    let rng = &mut world.rng;
    let earlier = world.clients.values().rev().take(6).choose(rng).filter(|_| rng.random_bool(0.8));
    let mut prompt = earlier.map(|client| client.prompt.clone()).unwrap_or_default();
    if rng.random_bool(0.5) {
        prompt.parts.truncate(rng.random_range(0..=prompt.parts.len()));
    }
    prompt.adapter ^= u8::from(rng.random_bool(0.05));
    for _ in 0..rng.random_range(usize::from(prompt.parts.is_empty())..3) {
        prompt = prompt.turn(rng.random_range(1..4), rng.random_range(1..400));
        prompt.parts.extend(rng.random_bool(0.3).then(|| Part::Picture(rng.random_range(0..6))));
    }
    while prompt.cells() >= world.config.context {
        prompt.parts.truncate(prompt.parts.len() * 9 / 10);
    }
    let request = Request {
        slot: rng.random_bool(0.1).then(|| rng.random_range(0..world.config.slots)),
        caching: [Caching::Off, Caching::Fresh].get(rng.random_range(0..12)).copied().unwrap_or_default(),
        ends_with_user: rng.random(),
        ..prompt.request([0, 5, 100, 700][rng.random_range(0..4)])
    };
    (prompt, request)
}

/// Requests come, leave and fail, pictures are late, and the arena is lent.
fn storm(world: &mut World) {
    for _ in 0..500 {
        let open: Vec<_> = world.clients.iter().filter(|(_, client)| !client.has_ended).map(|(&id, _)| id).collect();
        match (world.rng.random_range(0..100), open.iter().choose(&mut world.rng)) {
            (0..15, _) if open.len() < 7 => {
                let (prompt, request) = random_request(world);
                world.submit_as(&prompt, request);
            }
            (15..18, Some(&id)) => world.end(id),
            (18, Some(&id)) => {
                world.scheduler.abort(id);
                world.end(id);
            }
            _ => {}
        }
        (world.encoder_waits, world.pictures_are_late) = (world.rng.random_bool(0.05), world.rng.random_bool(0.2));
        let working = if world.rng.random_bool(0.02) { world.rng.random_range(0..8) } else { usize::MAX };
        world.step_with_moves(working);
    }
    (world.encoder_waits, world.pictures_are_late) = (false, false);
}

#[test]
fn under_pressure_every_cell_is_right_every_request_ends_and_nothing_is_lost() {
    let (mut moves, mut preempted) = (HashMap::new(), 0);
    for seed in 0..40 {
        let pick = |options: &[usize]| options[seed % options.len()];
        for config in configs(pick(&[700, 1536, 3000]), pick(&[1, 2, 4, 4])) {
            let cache_ram = Bytes::of(pick(&[0, 1500, 6000, 20_000, 1 << 20]));
            let checkpoints = pick(&[32, 0, 1, 2, 3, 32, 32]);
            let mut world =
                World::new(Config { cache_ram, checkpoints, mixes_rows: seed % 8 > 2, ..config }, seed as u64);
            storm(&mut world);
            world.drain();
            // This needs every page.
            assert_eq!(world.ask(&Prompt::default().turn(9, config.context - 1), 1).read, config.context - 1);
            world.scheduler.start_over();
            world.step();
            assert_eq!(world.device.host_memory(), Bytes(0));
            preempted += world.clients.values().filter(|client| client.starts > 1).count();
            world.device.moves.into_iter().for_each(|(kind, count)| *moves.entry(kind).or_insert(0) += count);
        }
    }
    assert!(preempted > 20 && moves.len() == 10 && moves.values().all(|&count| count > 20), "{preempted} {moves:?}");
}

#[test]
fn what_is_exported_stays_right_until_it_is_released_and_a_loaded_prefix_is_as_good_as_one_that_was_read() {
    let mut moves = HashMap::new();
    for seed in 0..24 {
        let pick = |options: &[usize]| options[seed % options.len()];
        for config in configs(pick(&[700, 1536, 3000]), pick(&[1, 2, 4, 4])) {
            let (cache_ram, checkpoints) =
                (Bytes::of(pick(&[0, 1500, 6000, 20_000, 1 << 20])), pick(&[32, 0, 1, 32, 3]));
            let mut world = World::new(Config { cache_ram, checkpoints, ..config }, seed as u64);
            world.has_storage = true;
            storm(&mut world);
            world.drain();
            world.has_storage = false;
            let exports = [std::mem::take(&mut world.exports), world.scheduler.export_all()].concat();
            world.scheduler.take_moves().into_iter().for_each(|next| world.device.apply(next));
            exports.into_iter().for_each(|export| world.check_and_release(export));
            assert_eq!(world.device.host_memory(), Bytes(0), "{seed} {config:?}");
            assert_eq!(world.ask(&Prompt::default().turn(9, config.context - 1), 1).read, config.context - 1);
            world.device.moves.into_iter().for_each(|(kind, count)| *moves.entry(kind).or_insert(0) += count);
        }
    }
    assert!(moves["export"] > 300 && moves["load"] > 300, "{moves:?}");
}

#[test]
fn requests_that_arrive_together_read_their_common_prefix_once() {
    for config in [1, 4].into_iter().flat_map(|slots| configs(8192, slots)) {
        let mut world = World::new(config, 0);
        let mut common = Prompt::default().turn(1, 5000);
        common.parts.pop();
        for topic in 2..8 {
            world.submit(&common.clone().turn(topic, 300), 50);
        }
        world.drain();
        assert_eq!(world.clients.values().map(|client| client.read).sum::<usize>(), 4999 + 6 * 300, "{config:?}");
    }
}

#[test]
fn requests_that_share_a_prefix_run_together_where_their_copies_would_not_fit() {
    for config in configs(8192, 4) {
        let mut world = World::new(config, 0);
        for topic in 2..6 {
            world.submit(&Prompt::default().turn(1, 6000).turn(topic, 100), 300);
        }
        world.run_until(|world| (0..4).all(|slot| world.scheduler.request(slot).is_some()));
    }
}

#[test]
fn a_change_reads_again_at_most_its_distance_from_the_end_or_2048() {
    // One long prompt, an agent's many turns, and one long reply.
    for (turns, length, reply) in [(1, 40_000, 0), (40, 700, 300), (1, 200, 9000)] {
        for config in &configs(41_000, 1)[..2] {
            let mut world = World::new(*config, 0);
            let mut whole = Prompt::default();
            for topic in 0..turns {
                whole = world.ask(&whole.turn(1 + topic, length), reply).prompt.clone();
            }
            assert!(world.device.host_memory() <= Bytes(16 * (device::STATE.0 + 64)));
            for distance in [1, 1900, 2500, 4700, 9000, 18_000, 36_500] {
                let Some(length) = whole.parts.len().checked_sub(distance) else { continue };
                let changed = Prompt { parts: whole.parts[..length].to_vec(), adapter: 0 }.turn(99, 2);
                let again = world.ask(&changed, 0).read - 2;
                assert!(again <= distance.max(2048), "{again} at {distance} of {turns} turns");
            }
        }
    }
}

#[test]
fn the_checkpoint_after_a_users_message_outlasts_many_tool_calls() {
    let mut world = World::new(configs(40_000, 1)[0], 0);
    let asked = Prompt::default().turn(1, 1000).turn(2, 3000).turn(3, 300);
    let mut whole = asked.clone();
    whole.parts.push(Part::Token(1));
    world.submit_as(&whole, Request { ends_with_user: true, ..whole.request(200) });
    for topic in 10..50 {
        whole = world.ask(&whole.turn(topic, 400), 200).prompt.clone();
    }
    assert_eq!(world.ask(&asked.turn(4, 50), 0).read, 50);
    assert_eq!(world.ask(&Prompt::default().turn(1, 1000).turn(5, 50), 0).read, 50);
}

#[test]
fn short_requests_pass_a_long_one_that_has_no_room_and_do_not_starve_it() {
    for config in configs(4096, 4) {
        let mut world = World::new(config, 0);
        let first = world.submit(&Prompt::default().turn(1, 1000), 1500);
        let long = world.submit(&Prompt::default().turn(2, 3900), 10);
        let short = world.submit(&Prompt::default().turn(3, 50), 10);
        world.run_until(|world| world.clients[&short].has_ended);
        assert!(!world.clients[&first].has_ended && world.clients[&long].starts == 0);
        for topic in 4.. {
            assert!(topic < 1000, "it starves");
            world.submit(&Prompt::default().turn(topic, 50), 200);
            (0..3).for_each(|_| drop(world.step()));
            if world.clients[&long].has_ended {
                break;
            }
        }
    }
}

#[test]
fn idle_pages_stay_on_the_device_until_they_are_needed_and_come_back_from_the_host() {
    let mut world = World::new(configs(8192, 1)[0], 0);
    let first = world.ask(&Prompt::default().turn(1, 3000), 200).prompt.clone();
    let second = world.ask(&Prompt::default().turn(2, 3000), 200).prompt.clone();
    let first = world.ask(&first.turn(3, 10), 200).prompt.clone();
    assert!(world.device.moves["restore page"] == 1 && world.device.moves["save page"] < 8);
    world.ask(&Prompt::default().turn(4, 8000), 10);
    for earlier in [first, second] {
        assert_eq!(world.ask(&earlier.turn(5, 10), 1).read, 11);
    }
}

#[test]
fn the_pages_that_a_lease_overwrites_are_handed_out_last() {
    let config = configs(4096, 1)[0];
    let Layout::Paged(pages) = config.layout else { panic!("it is paged") };
    for (length, live) in [(2048, 0), (2049, 1)] {
        let mut world = World::new(config, 0);
        world.ask(&Prompt::default().turn(1, length), 0);
        world.encoder_waits = true;
        assert_eq!(world.step(), Work::Lend { live: (pages.lent as u32 - live..pages.lent as u32).collect() });
    }
}
