--include served
-- KEYS[2] counts the publication's steps. It expires, in ARGV[3] milliseconds, before any record that they write.
redis.call('SET', KEYS[2], 0, 'PX', ARGV[3])
return 1
