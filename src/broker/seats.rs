//! How many connections each process, each user and the whole host may have.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use super::peer::Process;
use crate::lock::lock;

const PER_PROCESS: usize = 16;
const PER_USER: usize = 4096;
/// A connection's thread takes four mappings, of which Linux allows a process 65,530 by default.
const IN_ALL: usize = 8192;

/// The seats that are taken, with a `T` for each process that has any.
pub struct Seats<T>(Arc<Mutex<Taken<T>>>);

struct Taken<T> {
    all: usize,
    users: HashMap<u32, (usize, ())>,
    processes: HashMap<Process, (usize, Arc<T>)>,
}

/// One connection's seat, which is free again when this is dropped.
pub struct Seat<T> {
    taken: Arc<Mutex<Taken<T>>>,
    user: u32,
    process: Process,
    /// What the process's connections share.
    pub shared: Arc<T>,
}

impl<T> Seats<T> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Taken {
            all: 0,
            users: HashMap::new(),
            processes: HashMap::new(),
        })))
    }

    /// A seat for a connection, or why there is none. The process's `first` makes what they share.
    pub fn take(
        &self,
        user: u32,
        process: Process,
        first: impl FnOnce() -> T,
    ) -> Result<Seat<T>, &'static str> {
        let taken = &mut *lock(&self.0);
        if count(&taken.processes, &process) >= PER_PROCESS {
            return Err("it has too many connections");
        } else if count(&taken.users, &user) >= PER_USER {
            return Err("its user has too many connections");
        } else if taken.all >= IN_ALL {
            return Err("the broker has too many connections");
        }
        taken.all += 1;
        taken.users.entry(user).or_default().0 += 1;
        let entry = taken.processes.entry(process);
        let (seats, shared) = entry.or_insert_with(|| (0, Arc::new(first())));
        *seats += 1;
        Ok(Seat {
            taken: Arc::clone(&self.0),
            user,
            process,
            shared: Arc::clone(shared),
        })
    }
}

impl<T> Drop for Seat<T> {
    fn drop(&mut self) {
        let taken = &mut *lock(&self.taken);
        taken.all -= 1;
        release(&mut taken.users, self.user);
        release(&mut taken.processes, self.process);
    }
}

fn count<K: Eq + Hash, V>(holders: &HashMap<K, (usize, V)>, key: &K) -> usize {
    holders.get(key).map_or(0, |(seats, _)| *seats)
}

fn release<K: Eq + Hash, V>(holders: &mut HashMap<K, (usize, V)>, key: K) {
    if let Entry::Occupied(mut holder) = holders.entry(key) {
        holder.get_mut().0 -= 1;
        if holder.get().0 == 0 {
            holder.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_holds_and_a_seat_that_is_left_leaves_nothing_behind() {
        let seats = Seats::new();
        let take = |user, id| seats.take(user, Process { id, start: 0 }, || ());
        let fill = |user, ids: std::ops::Range<_>| -> Vec<_> {
            ids.map_while(|id| take(user, id).ok()).collect()
        };
        let one: Vec<_> = std::iter::from_fn(|| take(1, 0).ok()).collect();
        assert!(one.iter().all(|it| Arc::ptr_eq(&it.shared, &one[0].shared)));
        let held = [one, fill(1, 1..9000), fill(2, 10_000..19_000)];
        assert_eq!(held.each_ref().map(Vec::len), [16, 4096 - 16, 4096]);
        assert!(take(3, 20_000).is_err());

        drop(held);
        let taken = lock(&seats.0);
        assert_eq!(taken.all + taken.users.len() + taken.processes.len(), 0);
    }
}
