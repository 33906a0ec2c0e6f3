--include served
--include clock
-- Ends one shard's publication, and makes the version readable once every shard has ended one.
-- KEYS: state, the publication's count of steps, coverage, the finished shards.
-- ARGV: warehouse, version, the count expected, the publication's stamp, shard, number of shards, expiry in milliseconds.
local steps, stamp, shard, shards, expiry = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6]), ARGV[7]
local function began(text) return tonumber(text:match('^(%d+) ')) or 0 end

-- Shards that finished before the version was last retired, or under another expiry, do not count.
local terms = tostring(version.since) .. ' ' .. expiry
local finished = cjson.decode(redis.call('GET', KEYS[4]) or '{}')
if finished.terms ~= terms then finished = {terms = terms} end

local covered = redis.call('GET', KEYS[3])
local is_repeat = stamp == covered or stamp == finished[shard]
if not is_repeat and redis.call('GET', KEYS[2]) ~= steps then return {'lost'} end
redis.call('UNLINK', KEYS[2])
finished[shard] = stamp
if shards > 1 then redis.call('SET', KEYS[4], cjson.encode(finished), 'PX', expiry) end

-- Coverage is as old as the oldest shard, and ends before any record of that shard can expire.
local oldest = stamp
for index = 0, shards - 1 do
  local other = finished[tostring(index)]
  if not other then return 0 end
  if began(other) < began(oldest) then oldest = other end
end
local left = tonumber(expiry) - math.ceil((now - began(oldest)) / 1000)
if left <= 0 then return 0 end
if not covered or began(covered) <= began(oldest) then
  redis.call('SET', KEYS[3], oldest, 'PX', string.format('%d', left))
end
version.complete = true
redis.call('SET', KEYS[1], cjson.encode(state))
return 1
