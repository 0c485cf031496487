//! Visits every state of a small world around the lease, and checks the invariants of `docs/lease.md` in each.

mod world;

use std::collections::{HashSet, VecDeque};

use world::{Bug, Step, World};

/// The number of states, or the first broken invariant with a shortest way to it.
fn explore(bug: Option<Bug>) -> Result<usize, (&'static str, Vec<Step>)> {
    let mut seen = HashSet::from([World::new(bug)]);
    let mut queue = VecDeque::from([(World::new(bug), Vec::new())]);
    while let Some((world, steps)) = queue.pop_front() {
        if let Some(invariant) = world.violation() {
            return Err((invariant, steps));
        }
        for (step, next) in world.successors() {
            if !seen.contains(&next) {
                seen.insert(next.clone());
                queue.push_back((next, [&steps[..], &[step]].concat()));
            }
        }
    }
    Ok(seen.len())
}

#[test]
fn no_order_of_crashes_freezes_lost_connections_and_late_messages_breaks_an_invariant() {
    let states = explore(None).unwrap();
    println!("{states} states");
}

#[test]
fn each_planted_bug_is_found_by_the_invariant_that_it_breaks() {
    for (bug, invariant) in [
        (Bug::TheDeadlineFreesTheArena, "one tenant at a time"),
        (Bug::AClosedStreamFreesTheArena, "one tenant at a time"),
        (Bug::AnyReleaseFreesTheArena, "one tenant at a time"),
        (Bug::TheDecoderComputesUnnoted, "a holder has its weights"),
        (Bug::NobodyIsKilled, "the decoder gets the arena back"),
    ] {
        let (broken, steps) = explore(Some(bug)).unwrap_err();
        assert_eq!(broken, invariant, "{bug:?} after {steps:?}");
    }
}
