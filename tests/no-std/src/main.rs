//! Moves data through a ring, a proxy and the heap with no standard library and no allocator.
//! If anything in the core used `alloc`, this program would not link.
#![no_std]
#![no_main]

use core::alloc::Layout;
use core::fmt::{self, Write};
use core::panic::PanicInfo;

use farput_core::queue::{Native, Queues, Shape};
use farput_core::{Action, Allocator, Result, Signal, SignalOp, Start, StaticAllocator, Step};

const WORDS: usize = 64;
const ROUNDS: u64 = 1000;

/// Each round stores a row, gets it into a buffer, and puts that with a signal into a second row.
fn move_data() -> Result<()> {
    let (mut for_rings, mut for_world) = ([0; 8 << 10], [0; 16 << 10]);
    let allocator = StaticAllocator::new(&mut for_rings);
    let queues = Queues::<_, Native>::new(&allocator, Shape::new(1, 16))?;
    let (mut producer, consumer) = (queues.producer(0)?, queues.consumer(0, Native)?);
    let buffer = allocator.allocate(Layout::new::<[u64; WORDS]>())?;
    let local = buffer.host.map_or(0, |host| host.addr().get() as u64);
    let (pe, len) = (0, buffer.len as u64);

    // SAFETY: only the proxy touches the buffer.
    unsafe {
        farput_no_std::with_proxy(&mut for_world, consumer, &[buffer], |context, proxy| {
            let [first, second] = [context.alloc::<u64>(WORDS)?, context.alloc::<u64>(WORDS)?];
            let count = context.alloc_zeroed::<u64>(1)?;
            let signal = Some(Signal { offset: count.offset(), op: SignalOp::Add, value: 1 });
            for round in 1..=ROUNDS {
                let row: [u64; WORDS] = core::array::from_fn(|nth| round << 32 | nth as u64);
                let offsets = (first.offset()..).step_by(8);
                let stores = offsets.zip(row).map(|(offset, value)| Action::Store {
                    pe,
                    offset,
                    value,
                    len: 8,
                });
                for action in stores.chain([
                    Action::Get { pe, offset: first.offset(), destination: local, len },
                    Action::Put { pe, offset: second.offset(), source: local, len, signal },
                ]) {
                    while producer.push(&action.into())? == Start::Busy {
                        proxy.step()?;
                    }
                }
                while proxy.step()? != Step::Idle {}
                let mut arrived = [0; WORDS];
                context.read(&mut arrived, &second)?;
                assert_eq!((arrived, context.g(count.at(0), pe)?), (row, round));
            }
            [first, second, count].into_iter().try_for_each(|array| context.free(array))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    match move_data() {
        Ok(()) => writeln!(Output, "verified {ROUNDS} rounds").map_or(1, |()| 0),
        Err(error) => panic!("{error}"),
    }
}

#[link(name = "c")]
unsafe extern "C" {
    fn write(descriptor: i32, bytes: *const u8, len: usize) -> isize;
    safe fn _exit(status: i32) -> !;
}

struct Output;

impl Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the text has that length.
        let written = unsafe { write(1, text.as_ptr(), text.len()) };
        if written == text.len() as isize { Ok(()) } else { Err(fmt::Error) }
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let _ = writeln!(Output, "{info}");
    _exit(1)
}

/// The prebuilt `core` names this, though nothing unwinds.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
