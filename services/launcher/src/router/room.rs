//! Which models give way to another. It decides, and does nothing.

use sublet_domain::Bytes;

/// What a model takes of its device, by its plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub on_gpu: bool,
    pub memory: Bytes,
    /// What all models on that device may take together.
    pub budget: Bytes,
}

/// Which of the `loaded` stay beside a model with these `needs`, if no more than `most` may. The last are kept first.
pub fn who_stays(needs: Needs, loaded: &[Needs], mut most: usize) -> Vec<bool> {
    let mut room = needs.budget.saturating_sub(needs.memory);
    let mut stays = vec![false; loaded.len()];
    for (stays, other) in stays.iter_mut().zip(loaded).rev() {
        let memory = if other.on_gpu == needs.on_gpu { other.memory } else { Bytes(0) };
        *stays = most > 0 && memory <= room;
        if *stays {
            (most, room) = (most - 1, room.saturating_sub(memory));
        }
    }
    stays
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs(memory: u64) -> Needs {
        Needs { on_gpu: true, memory: Bytes(memory), budget: Bytes(24) }
    }

    #[test]
    fn only_what_is_in_the_way_gives_way() {
        let loaded = [needs(2), needs(20)];
        assert_eq!(who_stays(needs(2), &loaded, 3), [true, true]);
        assert_eq!(who_stays(needs(2), &loaded, 1), [false, true]);
        assert_eq!(who_stays(needs(20), &loaded, 3), [true, false]);
        assert_eq!(who_stays(needs(30), &loaded, 3), [false, false]);
        assert_eq!(who_stays(Needs { on_gpu: false, ..needs(20) }, &loaded, 3), [true, true]);
    }
}
