//! How much host memory this process could still use: the machine's, or less within a control group.

use std::path::Path;
use std::{fs, io};

use sublet_domain::Bytes;

/// A version of control groups: where its memory controller is mounted, and the names of its files and counters.
struct Layout {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    file_cache: [&'static str; 2],
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        file_cache: ["active_file", "inactive_file"],
    },
    Layout {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        file_cache: ["total_active_file", "total_inactive_file"],
    },
];

pub fn available() -> io::Result<Bytes> {
    let kibibytes = counter(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:");
    let machine = Bytes(kibibytes.ok_or_else(|| io::Error::other("/proc/meminfo has no MemAvailable"))? << 10);
    // A kernel without control groups has no such file, and sets no limit.
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(room_in_groups(Path::new("/sys/fs/cgroup"), &groups).map_or(machine, |room| room.min(machine)))
}

/// The least room in any group above this process. `membership` has lines such as `0::/user.slice`.
fn room_in_groups(mount: &Path, membership: &str) -> Option<Bytes> {
    let rooms = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let layout = LAYOUTS.iter().find(|layout| controllers.split(',').any(|name| name == layout.controller))?;
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| room(&mount.join(layout.controller).join(group), layout)).min()
    });
    rooms.min()
}

/// None if the group has no limit. Cached files count as room, since the kernel drops them before it kills.
fn room(group: &Path, layout: &Layout) -> Option<Bytes> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let statistics = read("memory.stat").unwrap_or_default();
    let cached = layout.file_cache.iter().filter_map(|name| counter(&statistics, name)).sum();
    Some(Bytes(number(layout.limit)?.saturating_sub(number(layout.usage)?.saturating_sub(cached))))
}

fn counter(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(files: &[(&str, &str)]) -> tempfile::TempDir {
        let mount = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        mount
    }

    #[test]
    fn the_limit_of_a_group_further_up_counts_and_cached_files_are_room() {
        let mount = mount(&[
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "700\n"),
            ("a/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.current", "10\n"),
        ]);
        assert_eq!(room_in_groups(mount.path(), "0::/a/b\n"), Some(Bytes(600)));
        assert_eq!(room_in_groups(mount.path(), "0::/other\n"), None);
    }

    #[test]
    fn a_container_on_version_one_sees_its_limit_at_the_root() {
        let mount = mount(&[("memory/memory.limit_in_bytes", "1000\n"), ("memory/memory.usage_in_bytes", "300\n")]);
        assert_eq!(room_in_groups(mount.path(), "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n"), Some(Bytes(700)));
    }
}
