"""The machine code through which a team of threads shares the pieces of a job.

The leader is the thread that steps. It deals each thread a run of pieces, so that the same core
tends to get the same data at every hop. A thread claims its own pieces from the front, and then
the others' from the back. So nobody waits for a thread that has not begun: the leader waits only
for pieces that are being run.

A thread that waits looks for a few dozen microseconds, and then sleeps on a lock.
"""

from __future__ import annotations

from string import Template

from hopline.backends.cpu.assembly import Function
from hopline.backends.cpu.module import flushing_denormals
from hopline.codegen.target import Target

LINE_WORDS = 16  # two cache lines, since a core fetches them in pairs
STEP, ACQUIRE, RELEASE, SIZE = range(4)
"""The words of a team's first line: three functions, and its threads with the leader."""
FIRST_SEAT, LOCK = 2, 2
"""The line of the leader's seat, which the others' follow; and a seat's word for its lock."""

_LOOKS = 2000

# A seat's `pieces` holds their end in its upper half, and in its lower half how many are unclaimed.
# A thread may read the job only while it holds a piece that it has not yet counted off `left`.
# Until then the leader cannot return, and so cannot write another job.
_TEXT = """
%Line = type [$line_words x i64]
%Team = type { ptr, ptr, ptr, i64 }  ; step, acquire, release, size
%Job = type { ptr, ptr, i64, i64 }  ; function, argument, threads, left
%Seat = type { i64, i64, ptr }  ; pieces, is_asleep, lock

define internal ptr @seat(ptr %team, i64 %thread) nounwind {
  %line = add i64 %thread, $first_seat
  %seat = getelementptr %Line, ptr %team, i64 %line
  ret ptr %seat
}

; Whether the lower half of the word is zero.
define internal i1 @is_empty(ptr %word) nounwind {
  %value = load atomic i64, ptr %word seq_cst, align 8
  %count = trunc i64 %value to i32
  %is_empty = icmp eq i32 %count, 0
  ret i1 %is_empty
}

; Returns once the word is empty, or once it is not. Whoever changes it must then call @wake.
define internal void @wait(ptr %team, ptr %seat, ptr %word, i1 %until_empty) nounwind {
entry:
  %is_asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  br label %look
look:
  %looks = phi i64 [0, %entry], [%more_looks, %pause], [0, %sleep]
  %empty = call i1 @is_empty(ptr %word)
  %is_over = icmp eq i1 %empty, %until_empty
  br i1 %is_over, label %done, label %pause
pause:
  $pause
  %more_looks = add i64 %looks, 1
  %is_patient = icmp ult i64 %more_looks, $looks
  br i1 %is_patient, label %look, label %lie_down
lie_down:
  store atomic i64 1, ptr %is_asleep seq_cst, align 8
  %empty_now = call i1 @is_empty(ptr %word)
  %is_over_now = icmp eq i1 %empty_now, %until_empty
  br i1 %is_over_now, label %get_up, label %sleep
get_up:
  ; If another thread has cleared the flag, it releases the lock too, and we must take that.
  %flag = atomicrmw xchg ptr %is_asleep, i64 0 seq_cst
  %was_woken = icmp eq i64 %flag, 0
  br i1 %was_woken, label %sleep, label %done
sleep:
  %acquire_at = getelementptr %Team, ptr %team, i32 0, i32 1
  %acquire = load ptr, ptr %acquire_at
  %lock_at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock_at
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
done:
  ret void
}

define internal void @wake(ptr %team, ptr %seat) nounwind {
entry:
  %is_asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %is_awake = call i1 @is_empty(ptr %is_asleep)
  br i1 %is_awake, label %done, label %clear
clear:
  %flag = atomicrmw xchg ptr %is_asleep, i64 0 seq_cst
  %got_up = icmp eq i64 %flag, 0
  br i1 %got_up, label %done, label %unlock
unlock:
  %release_at = getelementptr %Team, ptr %team, i32 0, i32 2
  %release = load ptr, ptr %release_at
  %lock_at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock_at
  call void %release(ptr %lock)
  br label %done
done:
  ret void
}

; Returns the piece, or -1 if the seat has none left.
define internal i64 @claim(ptr %seat, i1 %from_front) nounwind {
entry:
  br label %look
look:
  %pieces = load atomic i64, ptr %seat seq_cst, align 8
  %count = and i64 %pieces, u0xFFFFFFFF
  %is_empty = icmp eq i64 %count, 0
  br i1 %is_empty, label %none, label %try
try:
  %less = select i1 %from_front, i64 1, i64 u0x100000001
  %rest = sub i64 %pieces, %less
  %outcome = cmpxchg ptr %seat, i64 %pieces, i64 %rest seq_cst seq_cst
  %is_ours = extractvalue { i64, i1 } %outcome, 1
  br i1 %is_ours, label %claimed, label %look
claimed:
  %end = lshr i64 %pieces, 32
  %back = select i1 %from_front, i64 %count, i64 1
  %piece = sub i64 %end, %back
  ret i64 %piece
none:
  ret i64 -1
}

; Runs the piece that this thread has claimed, and then all that it can find.
; Returns whether that finished the job.
define internal i1 @work(ptr %team, i64 %thread, i64 %first) nounwind {
entry:
  %job = getelementptr %Line, ptr %team, i64 1
  %about = load { ptr, ptr, i64 }, ptr %job
  %function = extractvalue { ptr, ptr, i64 } %about, 0
  %argument = extractvalue { ptr, ptr, i64 } %about, 1
  %threads = extractvalue { ptr, ptr, i64 } %about, 2
  br label %run
run:
  %piece = phi i64 [%first, %entry], [%found, %search]
  %from = phi i64 [%thread, %entry], [%owner, %search]
  %before = phi i64 [0, %entry], [%done, %search]
  call void %function(ptr %argument, i64 %piece, i64 %thread)
  %done = add i64 %before, 1
  br label %search
search:
  %owner = phi i64 [%from, %run], [%next_owner, %move_on]
  %seat = call ptr @seat(ptr %team, i64 %owner)
  %is_own = icmp eq i64 %owner, %thread
  %found = call i64 @claim(ptr %seat, i1 %is_own)
  %has_found = icmp sge i64 %found, 0
  br i1 %has_found, label %run, label %move_on
move_on:
  %after = add i64 %owner, 1
  %next_owner = urem i64 %after, %threads
  %has_seen_all = icmp eq i64 %next_owner, %thread
  br i1 %has_seen_all, label %count_off, label %search
count_off:
  %left_at = getelementptr %Job, ptr %job, i32 0, i32 3
  %left = atomicrmw sub ptr %left_at, i64 %done seq_cst
  %is_last = icmp eq i64 %left, %done
  ret i1 %is_last
}

; Deals out all pieces but the first, which the leader keeps. No thread may go without one.
define void @deal(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count) nounwind {
entry:
  %job = getelementptr %Line, ptr %team, i64 1
  %with_function = insertvalue %Job poison, ptr %function, 0
  %with_argument = insertvalue %Job %with_function, ptr %argument, 1
  %with_threads = insertvalue %Job %with_argument, i64 %threads, 2
  %whole = insertvalue %Job %with_threads, i64 %count, 3
  store %Job %whole, ptr %job
  br label %next
next:
  %thread = phi i64 [0, %entry], [%dealt, %next]
  %start = phi i64 [1, %entry], [%end, %next]
  %dealt = add i64 %thread, 1
  %share = mul i64 %dealt, %count
  %end = udiv i64 %share, %threads
  %upper = shl i64 %end, 32
  %lower = sub i64 %end, %start
  %pieces = or i64 %upper, %lower
  %seat = call ptr @seat(ptr %team, i64 %thread)
  store atomic i64 %pieces, ptr %seat seq_cst, align 8
  call void @wake(ptr %team, ptr %seat)
  %more = icmp ult i64 %dealt, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

; The leader's part. It returns when `function(argument, piece, thread)` has run for every piece.
define void @step(ptr %team, i64 %wanted, ptr %function, ptr %argument, i64 %count) nounwind {
  %size_at = getelementptr %Team, ptr %team, i32 0, i32 3
  %size = load i64, ptr %size_at
  %at_hand = call i64 @llvm.umin.i64(i64 %wanted, i64 %size)
  %threads = call i64 @llvm.umin.i64(i64 %at_hand, i64 %count)
  call void @deal(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count)
  call i1 @work(ptr %team, i64 0, i64 0)
  %job = getelementptr %Line, ptr %team, i64 1
  %left = getelementptr %Job, ptr %job, i32 0, i32 3
  %seat = call ptr @seat(ptr %team, i64 0)
  call void @wait(ptr %team, ptr %seat, ptr %left, i1 true)
  ret void
}

; A helper's whole life. It ends when it is dealt a job without a function.
define internal void @serve(ptr %team, i64 %thread) nounwind {
entry:
  %job = getelementptr %Line, ptr %team, i64 1
  %seat = call ptr @seat(ptr %team, i64 %thread)
  %leader = call ptr @seat(ptr %team, i64 0)
  br label %idle
idle:
  call void @wait(ptr %team, ptr %seat, ptr %seat, i1 false)
  %piece = call i64 @claim(ptr %seat, i1 true)
  %came_late = icmp slt i64 %piece, 0
  br i1 %came_late, label %idle, label %claimed
claimed:
  %function = load ptr, ptr %job
  %is_dismissed = icmp eq ptr %function, null
  br i1 %is_dismissed, label %done, label %work
work:
  %is_last = call i1 @work(ptr %team, i64 %thread, i64 %piece)
  br i1 %is_last, label %report, label %idle
report:
  call void @wake(ptr %team, ptr %leader)
  br label %idle
done:
  ret void
}
"""


def team_text(target: Target) -> str:
    """Its functions are `step` for the leader, `help` for each other thread, and `deal`."""
    declarations = {"declare i64 @llvm.umin.i64(i64, i64)"}
    pause = ""
    if target.is_x86:
        declarations.add("declare void @llvm.x86.sse2.pause()")
        pause = "call void @llvm.x86.sse2.pause()"
    elif target.triple.startswith(("aarch64", "arm64")):  # its `yield` takes no time at all
        declarations.add("declare void @llvm.aarch64.isb(i32)")
        pause = "call void @llvm.aarch64.isb(i32 15)"
    f = Function(declarations)
    with flushing_denormals(f, target, declarations):
        f.lines.append("call void @serve(ptr %team, i64 %thread)")
    helper = ["define void @help(ptr %team, i64 %thread) nounwind {", *f.lines, "ret void", "}"]
    text = Template(_TEXT).substitute(
        line_words=LINE_WORDS, first_seat=FIRST_SEAT, pause=pause, looks=_LOOKS
    )
    return "\n".join([*sorted(declarations), text, *helper])
